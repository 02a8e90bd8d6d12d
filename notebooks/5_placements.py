# Databricks notebook source
# MAGIC %md
# MAGIC # A table for every placement
# MAGIC One run writes the lists for the home page, for reordering, for the cart, for campaigns and for each country.
# MAGIC Leave a widget empty to omit its table. `buy_again` is written if repeat purchases are common.

# COMMAND ----------

import recjobs

LABELS = {
    "events": "Event table",
    "items": "Item table",
    "output": "Output schema",
    "work_dir": "Work directory in a volume",
    "config": "Settings file (optional)",
    "columns.basket": "Order id column",
    "columns.quantity": "Quantity column",
    "columns.value": "Revenue column",
    "audiences.items": "SQL condition on the campaign's items",
    "popular.by": "Segment columns, such as country",
}
for key, label in LABELS.items():
    dbutils.widgets.text(key.replace(".", "_"), "", label)

# COMMAND ----------

widget_values = {key: dbutils.widgets.get(key.replace(".", "_")) for key in LABELS}
run = recjobs.run(spark, **{key: value for key, value in widget_values.items() if value})

# COMMAND ----------

# MAGIC %md
# MAGIC The first rows of each table. The summary above compares each with a simple baseline, on held-out events.

# COMMAND ----------

for name in ("buy_again", "bought_together", "audiences", "popular_by_segment"):
    if spark.catalog.tableExists(f"{run.output}.{name}"):
        display(spark.table(f"{run.output}.{name}").where("rank <= 3").limit(30))
