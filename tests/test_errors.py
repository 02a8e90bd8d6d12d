import pytest
from py4j.protocol import Py4JJavaError
from pyspark.errors import AnalysisException

from recjobs.errors import GateError, get_error_condition, unwrap_gate_errors


def test_error_condition_of_pyspark_exception(spark):
    with pytest.raises(AnalysisException) as exception_info:
        spark.table("missing_table")
    assert get_error_condition(exception_info.value) == "TABLE_OR_VIEW_NOT_FOUND"


def test_error_condition_of_java_spark_throwable(spark):
    error = Py4JJavaError("message", spark._jvm.org.apache.spark.SparkException.internalError("message"))
    assert get_error_condition(error) == "INTERNAL_ERROR"


def test_error_condition_of_other_java_exception_is_none(spark):
    assert get_error_condition(Py4JJavaError("message", spark._jvm.java.io.IOException("message"))) is None


def test_error_condition_of_python_exception_is_none():
    assert get_error_condition(ValueError("message")) is None


def test_gate_error_in_worker_traceback_is_unwrapped():
    traceback = "Task failed.\nTraceback (most recent call last):\n  ...\nrecjobs.errors.GateError: A score is NaN."
    with pytest.raises(GateError) as exception_info, unwrap_gate_errors():
        raise RuntimeError(traceback)
    assert str(exception_info.value) == "Quality gate failed: A score is NaN. The recommendations table is unchanged."


def test_other_error_is_not_unwrapped():
    with pytest.raises(RuntimeError, match="Task failed"), unwrap_gate_errors():
        raise RuntimeError("Task failed.")
