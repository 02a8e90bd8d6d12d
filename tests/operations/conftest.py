import pytest

from tests.operations.pipeline_fixture import Pipeline


@pytest.fixture(scope="session")
def published_pipeline(spark, tmp_path_factory):
    return Pipeline(spark, tmp_path_factory.mktemp("pipeline") / "lake").create()


@pytest.fixture
def pipeline(published_pipeline):
    """An output that has published one run. A test may change it and its sources."""
    return published_pipeline.reset()
