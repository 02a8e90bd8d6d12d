import numpy as np
import pandas as pd
import pytest

import recjobs
from recjobs.data.dataset import Fold
from recjobs.settings import load_settings
from recjobs.workflows.batch import BatchJob
from tests import delta_helpers, synthetic_data

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning:petastorm")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """Settings for sources with variable-length histories, some null ratings and a user without events."""
    directory = tmp_path_factory.mktemp("sources")
    log = synthetic_data.add_ratings(synthetic_data.generate_log()).sample(frac=0.8, random_state=0)
    events = synthetic_data.to_events(log)
    events = events.assign(rating=events.rating.where(events.item_id % 7 > 0))
    users = pd.DataFrame({"user_id": [1, 2, 9999], "country": "NL"})
    return {
        "events": delta_helpers.write_table(directory / "events", events),
        "users": delta_helpers.write_table(directory / "users", users),
        "columns.rating": "rating",
        "models": "mind",
        "training.max_steps": 100,
    }


@pytest.fixture(scope="module")
def dataset(spark, settings, tmp_path_factory):
    """A prepared dataset whose directory path contains a space."""
    output_directory = tmp_path_factory.mktemp("prepared") / "with space"
    job = BatchJob.start(spark, load_settings(None, settings | {"output": output_directory}))
    return job.execute("prepare").dataset


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "output"


@pytest.fixture(scope="module")
def petastorm_run(spark, settings, output_directory):
    return recjobs.run(spark, **settings, output=output_directory, training={"reader": "petastorm", "workers": 2})


@pytest.mark.parametrize("last_fold", list(Fold))
def test_petastorm_reader_matches_arrow_reader(dataset, last_fold):
    expected, actual = (
        dataset.model_copy(update={"reader": reader}).read_shard(0).get_histories(last_fold)
        for reader in ("arrow", "petastorm")
    )
    for field in ("users", "times", "ratings", "weights"):
        np.testing.assert_array_equal(getattr(actual, field), getattr(expected, field))
    for field in ("items", "seen", "profile"):
        np.testing.assert_equal(vars(getattr(actual, field)), vars(getattr(expected, field)))


def test_run_uses_petastorm_reader(petastorm_run):
    assert petastorm_run.dataset.reader == "petastorm"


def test_model_trained_with_petastorm_outperforms_trending(petastorm_run):
    ndcg = {metric.model: metric.value for metric in petastorm_run.metrics if metric.metric == "ndcg"}
    assert ndcg["mind"] > 3 * ndcg["trending"]


@pytest.mark.usefixtures("petastorm_run")
def test_petastorm_run_publishes_recommendations_for_every_user(output_directory):
    assert len(delta_helpers.to_lists(delta_helpers.read_table(output_directory / "recommendations"))) == 401


def test_petastorm_rejects_object_storage_work_dir(spark, settings, tmp_path):
    with pytest.raises(recjobs.InputError, match="Set work_dir to a mounted path"):
        recjobs.run(spark, **settings, output=tmp_path / "out", work_dir="memory://w", training={"reader": "petastorm"})
