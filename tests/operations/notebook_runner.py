"""Runs a Databricks notebook's source in this process."""

import ast
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).parents[2]


def execute_notebook(spark, name, **widget_values):
    """Return what the notebook displayed, including the values of its expression statements."""
    source, widgets, outputs = (ROOT / "notebooks" / name).read_text(), {}, []
    assert source.startswith("# Databricks notebook source\n")

    def declare_widget(name, default, *_):
        widgets[name] = widget_values.pop(name, default)

    widget_api = SimpleNamespace(text=declare_widget, dropdown=declare_widget, get=widgets.__getitem__)
    namespace = {"spark": spark, "dbutils": SimpleNamespace(widgets=widget_api), "displayHTML": outputs.append}
    namespace["display"] = lambda rows: outputs.append(rows.toPandas())
    for cell in source.split("\n# COMMAND ----------\n"):
        for statement in ast.parse(cell).body:
            if not isinstance(statement, ast.Expr):
                exec(ast.unparse(statement), namespace)
            elif (value := eval(ast.unparse(statement), namespace)) is not None:
                outputs.append(repr(value))
    assert not widget_values, f"{name} does not declare these widgets"
    return outputs
