"""The detection of serverless compute, and what it refuses. `tests/cluster/test_serverless.py` uses a real server."""

import pytest
from pyspark.errors import AnalysisException

from recjobs.datasets.source_counts import SourceCounts
from recjobs.errors import InputError
from recjobs.models import MODELS
from recjobs.runtime import serverless
from recjobs.settings import load_settings
from recjobs.workflows.platform_limits import check_models, select_supported_models

ALL_STEPS = ("prepare", "train", "publish")
SMALL_LOG = SourceCounts(events=5000, users=400, items=200)
MEDIUM_LOG = SourceCounts(events=500_000, users=25_000, items=20_000)
MANY_USERS = SourceCounts(events=100_000_000, users=5_000_000, items=10_000)
MANY_ITEMS = SourceCounts(events=10_000_000, users=500_000, items=1_000_000)


class FakeSession:
    """Its `conf` raises from the methods named in `rejected_methods`, for any key but the time zone."""

    def __init__(self, *rejected_methods):
        self.conf, self.rejected_methods, self.request_count = self, rejected_methods, 0

    def __getattr__(self, method):
        def send_request(key, *_):
            self.request_count += 1
            if method in self.rejected_methods and key != "spark.sql.session.timeZone":
                raise AnalysisException(f"[CONFIG_NOT_AVAILABLE] Configuration {key} is not available.")

        return send_request


SERVERLESS = FakeSession("get", "set", "unset")


@pytest.fixture(autouse=True)
def enable_connect_mode(monkeypatch):
    monkeypatch.setattr(serverless, "is_remote", lambda: True)


def create_settings(**overrides):
    return load_settings(None, {"events": "-", "output": "-"} | overrides)


@pytest.mark.parametrize(("rejected_methods", "expected"), [((), False), (("get",), True), (("set",), True)])
def test_a_connect_session_is_serverless_if_it_rejects_an_unlisted_key(rejected_methods, expected):
    assert serverless.is_serverless(FakeSession(*rejected_methods)) == expected


def test_the_environment_variable_identifies_serverless(monkeypatch):
    monkeypatch.setenv("IS_SERVERLESS", "TRUE")
    assert serverless.is_serverless(FakeSession())


def test_a_session_is_probed_once():
    serverless.is_serverless(session := FakeSession())
    request_count = session.request_count
    serverless.is_serverless(session)
    assert session.request_count == request_count


def test_a_classic_session_is_not_probed(monkeypatch):
    monkeypatch.setattr(serverless, "is_remote", lambda: False)
    assert not serverless.is_serverless(session := FakeSession("get"))
    assert session.request_count == 0


def test_a_failed_connection_is_not_taken_for_serverless():
    def raise_connection_error(*_):
        raise ConnectionError

    (session := FakeSession()).get = raise_connection_error
    with pytest.raises(ConnectionError):
        serverless.is_serverless(session)


def test_other_sessions_have_no_limits():
    settings = create_settings(deletion_vectors=True, training={"workers": 2})
    assert select_supported_models(FakeSession(), settings, ALL_STEPS, MANY_ITEMS) == settings.models


@pytest.mark.parametrize(
    ("key", "value"), [("training.workers", 2), ("training.reader", "petastorm"), ("deletion_vectors", True)]
)
def test_an_unsupported_setting_is_refused_by_name_before_counting(key, value):
    with pytest.raises(InputError, match=f"^{key} = .* is not supported on serverless"):
        select_supported_models(SERVERLESS, create_settings(**{key: value}), ALL_STEPS)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_fits_a_small_log(name):
    assert select_supported_models(SERVERLESS, create_settings(models=[name]), ALL_STEPS, SMALL_LOG) == [name]


def test_the_default_blend_fits_a_small_log():
    assert select_supported_models(SERVERLESS, settings := create_settings(), ALL_STEPS, SMALL_LOG) == settings.models


def test_a_model_that_fits_no_log_is_refused_before_counting():
    with pytest.raises(InputError, match=r"^Training mind needs an estimated [\d,]+ MiB, and serverless"):
        select_supported_models(SERVERLESS, create_settings(models=["mind"], mind={"dimensions": 1024}), ALL_STEPS)


def test_the_member_that_is_too_large_is_named():
    with pytest.raises(InputError, match=r"^Training als needs .* 5,000,000 users"):
        select_supported_models(SERVERLESS, create_settings(models=["mind", "als"]), ALL_STEPS, MANY_USERS)


def test_a_blend_is_refused_although_each_member_fits():
    with pytest.raises(InputError, match=r"^Training the blend of mind, als needs"):
        select_supported_models(SERVERLESS, create_settings(models=["mind", "als"]), ALL_STEPS, MEDIUM_LOG)


def test_the_rows_of_the_items_table_count_as_items():
    counts = SMALL_LOG.model_copy(update={"table_rows": {"items": 1_000_000}})
    with pytest.raises(InputError, match=r"^Training mind needs"):
        select_supported_models(SERVERLESS, create_settings(models=["mind"]), ALL_STEPS, counts)


def test_default_models_that_do_not_fit_are_left_out_and_logged(capsys):
    assert select_supported_models(SERVERLESS, create_settings(), ALL_STEPS, MANY_USERS) == ["mind"]
    assert "als is left out" in capsys.readouterr().err


def test_the_default_models_are_never_reduced_to_trending():
    with pytest.raises(InputError, match="Use a classic cluster"):
        select_supported_models(
            SERVERLESS, create_settings(), ALL_STEPS, MANY_ITEMS.model_copy(update={"items": 200_000})
        )


def test_prepare_accepts_what_only_training_cannot_run():
    settings = create_settings(models=["mind"], training={"workers": 2})
    assert select_supported_models(SERVERLESS, settings, ["prepare"], MANY_ITEMS) == ["mind"]


def test_prepare_keeps_the_default_models():
    assert (
        select_supported_models(SERVERLESS, settings := create_settings(), ["prepare"], MEDIUM_LOG) == settings.models
    )


def test_prepare_refuses_a_neighbor_search_that_does_not_fit():
    with pytest.raises(InputError, match=r"^Neighbor search for item_knn needs .* history\.users_per_item"):
        select_supported_models(SERVERLESS, create_settings(models=["item_knn"]), ["prepare"], MANY_ITEMS)


def test_scoring_accepts_a_model_that_is_too_large_to_train():
    settings = create_settings(models=["als"], training={"workers": 2})
    assert select_supported_models(SERVERLESS, settings, ["publish"], MANY_USERS) == ["als"]


def test_scoring_refuses_a_default_model_of_an_existing_run():
    with pytest.raises(InputError, match=r"^Scoring with mind needs"):
        check_models(SERVERLESS, create_settings(), ["publish"], ["mind"], MANY_ITEMS)
