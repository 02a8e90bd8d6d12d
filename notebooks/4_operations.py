# Databricks notebook source
# MAGIC %md
# MAGIC # Operating the job
# MAGIC Shows the live run, the outcome of each run, and the latest report.
# MAGIC The output is modified only if the action is `refresh` or `rollback`.

# COMMAND ----------

import recjobs

dbutils.widgets.text("output", "", "Output schema")
dbutils.widgets.dropdown("action", "look", ["look", "refresh", "rollback"], "Action")
dbutils.widgets.text("to", "", "Run id to restore (default: the previous run)")

# COMMAND ----------

output, action = dbutils.widgets.get("output"), dbutils.widgets.get("action")
if action == "refresh":
    recjobs.refresh(spark, output)
elif action == "rollback":
    recjobs.rollback(spark, output, dbutils.widgets.get("to") or None)
recjobs.status(spark, output)

# COMMAND ----------

runs = spark.table(f"{output}.runs").orderBy("finished_at", ascending=False)
display(runs.select("finished_at", "run_id", "outcome", "message", "source_version", "seconds"))

# COMMAND ----------

displayHTML(recjobs.report(spark, output).html)
