import tomllib
from types import SimpleNamespace

import pytest

import recjobs
from recjobs.settings import load_settings
from recjobs.workflows import tune
from tests import delta_helpers, synthetic_data
from tests.output_capture import run_cli


@pytest.fixture(scope="module")
def tuning(spark, tmp_path_factory):
    """A mock clock advances one second per trial. At this `als.regularization`, the default confidence underfits."""
    directory, clock, evaluate = (
        tmp_path_factory.mktemp("tune"),
        SimpleNamespace(seconds=0),
        tune._ModelSearch._evaluate,
    )
    events = delta_helpers.write_table(directory / "events", synthetic_data.to_events(synthetic_data.generate_log()))
    config, output = directory / "tuned.toml", directory / "output"

    def evaluate_and_advance_clock(search, values):
        clock.seconds += 1
        return evaluate(search, values)

    overrides = ["models=[als,item_knn,trending]", "als.regularization=1000", "rules.seen_for_type={}"]
    flags = ["--events", events, "--output", output, "--budget", "9s", "--into", config]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "monotonic", lambda: clock.seconds)
        patch.setattr(tune._ModelSearch, "_evaluate", evaluate_and_advance_clock)
        stdout = run_cli("tune", *flags, *(f"--set={override}" for override in overrides)).stdout
    return SimpleNamespace(events=events, output=output, config=config, settings=load_settings(config), stdout=stdout)


def test_the_settings_file_keeps_the_overrides(tuning):
    settings = tuning.settings
    assert (settings.events, settings.als.regularization) == (tuning.events, 1000)
    assert "seen_for_type" in settings.rules.model_fields_set


def test_the_settings_file_has_the_improved_setting(tuning):
    assert tuning.settings.als.confidence > 20


def test_the_settings_file_omits_the_trial_timeout(tuning):
    assert "training" not in tomllib.loads(tuning.config.read_text())


def test_the_budget_is_shared_equally_between_searchable_models(tuning):
    assert tuning.stdout.count("at best of 4 trials") == 2


def test_tuning_writes_no_table(tuning):
    assert not delta_helpers.get_versions(tuning.output)
    assert not list((tuning.output / "_recjobs").iterdir())


def test_an_existing_settings_file_is_not_overwritten(spark, tuning):
    with pytest.raises(recjobs.InputError, match="new file"):
        recjobs.tune(spark, tuning.config, into=tuning.config)
