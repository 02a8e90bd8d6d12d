"""Explains one user's list, from the published tables alone."""

from pyspark.sql import functions as F

from recjobs.datasets.history_table import HISTORIES
from recjobs.errors import InputError
from recjobs.manifests.live import require_live
from recjobs.manifests.run_store import RunStore
from recjobs.reporting.explanations import explain_users
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS


class Text(str):
    """A string that a notebook shows without quotes."""

    __repr__ = str.__str__


def explain_user(output: OutputStore, user_id: object) -> str:
    run, histories = require_live(RunStore(output)).run, output[HISTORIES].read()
    history = histories.where(F.col("user_id") == F.lit(str(user_id)).try_cast(histories.schema["user_id"].dataType))
    if not (explanations := explain_users(output, run, history, output[RECOMMENDATIONS.table].read())):
        raise InputError(f"Run {run.run_id} has no user {user_id}. For an unknown user, read popular_items.")
    return Text("\n".join([f"User {user_id}, in run {run.run_id}", "", *explanations[0].format_lines()]))
