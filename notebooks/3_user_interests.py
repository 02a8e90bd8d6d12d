# Databricks notebook source
# MAGIC %md
# MAGIC # A user's interests
# MAGIC MIND represents each user by several embedding vectors, one per interest.
# MAGIC This notebook shows the items closest to each vector. It requires a published output.

# COMMAND ----------

from pyspark.sql import Window
from pyspark.sql import functions as F

import recjobs

dbutils.widgets.text("output", "", "Output schema")
dbutils.widgets.text("user", "", "User id (default: any user)")

# COMMAND ----------

output = dbutils.widgets.get("output")
user_id = dbutils.widgets.get("user") or spark.table(f"{output}.user_interests").first().user_id
recjobs.explain(spark, output, user_id)

# COMMAND ----------

# MAGIC %md
# MAGIC The five items with the largest dot product for each interest, including seen items. An inner-product
# MAGIC index over `item_vectors`, queried with `user_interests`, returns the same items.

# COMMAND ----------

interests = spark.table(f"{output}.user_interests").where(F.col("user_id") == user_id)
interests = interests.withColumnRenamed("vector", "interest_vector")
products = F.zip_with("interest_vector", "vector", lambda left, right: left * right)
scores = interests.join(spark.table(f"{output}.item_vectors"), "run_id").select(
    "interest", "item_id", F.aggregate(products, F.lit(0.0), lambda total, product: total + product).alias("score")
)
rank = F.row_number().over(Window.partitionBy("interest").orderBy(F.desc("score")))
display(scores.withColumn("rank", rank).where("rank <= 5").orderBy("interest", "rank"))
