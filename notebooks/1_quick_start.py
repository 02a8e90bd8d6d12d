# Databricks notebook source
# MAGIC %md
# MAGIC # Quick start
# MAGIC Builds a recommendations table from an event table. Install the recjobs wheel on the cluster, run the
# MAGIC first cell, and fill in the widgets. The event table needs a user column and an item column, and should
# MAGIC have a time column.

# COMMAND ----------

import recjobs

dbutils.widgets.text("events", "", "Event table")
dbutils.widgets.text("items", "", "Item table (optional)")
dbutils.widgets.text("output", "", "Output schema")
dbutils.widgets.text("work_dir", "", "Work directory in a volume")
dbutils.widgets.text("config", "", "Settings file (optional)")
dbutils.widgets.text("user", "user_id", "User column")
dbutils.widgets.text("item", "item_id", "Item column")
dbutils.widgets.text("time", "timestamp", "Time column")

# COMMAND ----------

widget_values = {name: dbutils.widgets.get(name) for name in ("events", "items", "output", "work_dir", "config")}
settings = {name: value for name, value in widget_values.items() if value}
columns = {name: dbutils.widgets.get(name) for name in ("user", "item", "time")}
run = recjobs.run(spark, **settings, columns=columns)

# COMMAND ----------

# MAGIC %md
# MAGIC The recommendations are an ordinary Delta table.

# COMMAND ----------

display(spark.table(f"{run.output}.recommendations").orderBy("user_id", "rank").limit(100))

# COMMAND ----------

# MAGIC %md
# MAGIC Every run writes an HTML report.

# COMMAND ----------

displayHTML(recjobs.report(spark, run.output).html)
