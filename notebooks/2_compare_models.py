# Databricks notebook source
# MAGIC %md
# MAGIC # Comparing models
# MAGIC Trains each model on the same split and evaluates it on the held-out events. Nothing is published. Set column
# MAGIC names other than `user_id`, `item_id` and `timestamp` in the settings file.

# COMMAND ----------

import recjobs

dbutils.widgets.text("events", "", "Event table")
dbutils.widgets.text("items", "", "Item table (optional)")
dbutils.widgets.text("output", "", "Output schema")
dbutils.widgets.text("work_dir", "", "Work directory in a volume")
dbutils.widgets.text("config", "", "Settings file (optional)")
dbutils.widgets.text("models", "mind, als, item_knn", "Models")
dbutils.widgets.dropdown("split", "time", ["time", "leave_one_out", "random"], "Split")

# COMMAND ----------

widget_values = {name: dbutils.widgets.get(name) for name in ("events", "items", "output", "work_dir", "config")}
settings = {name: value for name, value in widget_values.items() if value}
run = recjobs.evaluate(
    spark, **settings, models=dbutils.widgets.get("models"), evaluation={"split": dbutils.widgets.get("split")}
)

# COMMAND ----------

# MAGIC %md
# MAGIC `low` and `high` bound the 95% confidence interval. `trending` is always included as the baseline.

# COMMAND ----------

metrics = spark.table(f"{run.output}.metrics")
display(metrics.where((metrics.run_id == run.run_id) & (metrics.metric == "ndcg")).orderBy("value", ascending=False))

# COMMAND ----------

displayHTML(recjobs.report(spark, run.output, run.run_id, run.work_dir).html)
