"""Items that are added to the `items` table after a run, by their text, their embeddings or an encoder."""

import numpy as np
import pandas as pd
import pytest
from deltalake import write_deltalake

import recjobs
from recjobs.settings import load_settings
from recjobs.sources.content import ContentColumns, detect_content
from tests import delta_helpers, synthetic_data

NOUNS = np.array(["teapot", "lantern", "cushion", "bicycle", "notebook", "hammock", "umbrella", "whisk"])
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
pytestmark = pytest.mark.xdist_group("new items")


def get_groups(item_ids):
    return np.where(item_ids < 200, item_ids // 25, item_ids % 8)


def write_items(directory, count, column):
    ids = np.arange(count)
    values = {"title": [f"Large {noun} {i % 7}" for i, noun in enumerate(NOUNS[get_groups(ids)])]}
    values["vector"] = list(np.eye(8)[get_groups(ids)] + np.random.default_rng(0).normal(0, 0.1, (count, 8)))
    rows = pd.DataFrame({"item_id": ids, column: values[column], "is_new": ids >= 200})
    return delta_helpers.write_table(directory / "items", rows)


def run_job(spark, directory, item_count=200, column="title", **settings):
    if not (events := directory / "events").exists():
        delta_helpers.write_table(events, synthetic_data.to_events(synthetic_data.generate_log()))
    settings = {"models": ["mind", "als"], "top_n": 10, "training.max_steps": 60} | settings
    items = write_items(directory, item_count, column)
    return recjobs.run(spark, events=events, items=items, output=directory / "output", **settings)


def read_table(directory, name="recommendations"):
    return delta_helpers.read_table(directory / "output" / name)


def is_in_user_group(directory, rows):
    user_groups = delta_helpers.read_table(directory / "events").groupby("user_id").item_id.first() // 25
    return get_groups(rows.item_id) == rows.user_id.map(user_groups)


def measure_group_accuracy(directory, rows):
    return is_in_user_group(directory, rows).mean()


@pytest.fixture(scope="module")
def refreshed(spark, tmp_path_factory):
    """Eight items, one of each group, are added after the run."""
    run_job(spark, directory := tmp_path_factory.mktemp("refreshed"), **{"rules.new_item_share": 0.1})
    write_items(directory, 208, "title")
    recjobs.refresh(spark, directory / "output")
    return directory


def test_a_refresh_gives_each_user_the_new_item_of_their_group(refreshed):
    rows = read_table(refreshed).query("item_id >= 200")
    assert (rows.user_id.nunique(), set(rows.source)) == (400, {"new_items"})
    assert measure_group_accuracy(refreshed, rows) > 0.95


def test_a_refresh_gives_new_items_similar_items(refreshed):
    rows = read_table(refreshed, "similar_items").query("item_id >= 200 and rank <= 3")
    assert len(rows) == 24
    assert (get_groups(rows.similar_item_id) == get_groups(rows.item_id)).all()


def test_a_refresh_gives_new_items_vectors_that_match_the_interests(refreshed):
    vectors = np.stack(read_table(refreshed, "item_vectors").query("item_id >= 200").sort_values("item_id").vector)
    interests = read_table(refreshed, "user_interests")
    best_items = 200 + (np.stack(interests.vector) @ vectors.T).argmax(1)
    assert measure_group_accuracy(refreshed, interests.assign(item_id=best_items)) > 0.9


@pytest.fixture(scope="module")
def lifecycle(spark, tmp_path_factory):
    """The lists after each command on one output, whose title column is renamed before the refresh."""
    directory, settings = tmp_path_factory.mktemp("lifecycle"), {"models": ["als", "ease"], "rules.diversity": 0.2}
    settings["rules.new_item_share"] = 0.1
    output, first_run = directory / "output", run_job(spark, directory, 208, **settings)
    lists = {"first": read_table(directory)}
    second_run = run_job(spark, directory, 216, **settings | {"rules.new_item_share": 0.2})
    assert second_run.warm_start_run_id == first_run.run_id
    lists["warm"] = read_table(directory)
    recjobs.publish(spark, directory / "email", output, rules={"new_item_share": 0.3})
    lists["promoted"] = delta_helpers.read_table(directory / "email/recommendations")
    recjobs.rollback(spark, output)
    lists["restored"] = read_table(directory)
    renamed = delta_helpers.read_table(directory / "items").rename(columns={"title": "label"})
    write_deltalake(directory / "items", renamed, mode="overwrite", schema_mode="overwrite")
    assert recjobs.refresh(spark, output, dry_run=True).has_pending_changes
    recjobs.refresh(spark, output)
    return directory, lists | {"renamed": read_table(directory)}


@pytest.mark.parametrize(
    ("step", "share"), {"first": 0.1, "warm": 0.2, "promoted": 0.3, "restored": 0.1, "renamed": 0.1}.items()
)
def test_each_command_keeps_its_share_of_suitable_new_items(lifecycle, step, share):
    directory, lists = lifecycle
    rows = lists[step].query("item_id >= 200")
    assert rows.groupby("user_id").size().reindex(range(400), fill_value=0).min() >= round(10 * share)
    # Diversity may add a new item of another group, so this counts the users who have one of their own.
    assert rows[is_in_user_group(directory, rows)].user_id.nunique() > 0.95 * 400


def test_a_run_whose_eligible_items_are_all_new_ranks_them_by_embedding(spark, tmp_path, capsys):
    run = run_job(spark, tmp_path, 224, "vector", **{"rules.eligible": "is_new", "models": ["als", "ease"]})
    assert measure_group_accuracy(tmp_path, read_table(tmp_path).query("rank <= 3")) > 0.95
    assert (run.counts["new items"], run.counts["short lists"]) == (24, 0)
    assert "vector (8 numbers)" in capsys.readouterr().out


def test_the_encoder_embeds_only_changed_texts(spark, tmp_path, capsys):
    run_job(spark, tmp_path, **{"attributes.encoder": ENCODER, "models": "als", "rules.new_item_share": 0.1})
    assert "Embedding 56 new" in capsys.readouterr().err
    titles = delta_helpers.read_table(tmp_path / "items")
    titles.loc[200] = [200, "Porcelain kettle for brewing tea", True]  # shares no word with the teapots
    delta_helpers.write_table(tmp_path / "items", titles)
    recjobs.refresh(spark, tmp_path / "output")
    assert "Embedding 1 new" in capsys.readouterr().err
    assert (read_table(tmp_path, "similar_items").query("item_id == 200 and rank <= 3").similar_item_id < 25).sum() == 3


def test_an_encoder_that_cannot_be_loaded_is_an_input_error(spark, tmp_path):
    with pytest.raises(recjobs.InputError, match=r"attributes\.encoder = .* failed: .*recjobs\[text\]"):
        run_job(spark, tmp_path, **{"attributes.encoder": str(tmp_path / "missing"), "models": "als"})


@pytest.fixture(scope="module")
def items(spark):
    rows = [
        (
            i,
            "long text " * 30,
            f"A{i}",
            f"https://a/{i}",
            "Home goods",
            f"赤い急須{i}",
            "Mug",
            [0.5] * 4,
            [0.5] * (5 + i),
        )
        for i in range(3)
    ]
    return spark.createDataFrame(rows, ["item_id", "about", "sku", "url", "aisle", "商品", "name", "vector", "prices"])


def detect_columns(items, /, **attributes):
    return detect_content(
        items, load_settings(None, {"events": "-", "output": "-", "items": "-", "attributes": attributes})
    )


def test_text_and_embeddings_are_detected(items):
    assert detect_columns(items) == ContentColumns(texts=["商品", "aisle", "name", "about"], embeddings={"vector": 4})


def test_settings_limit_the_detection(items):
    assert detect_columns(items, items=["sku", "aisle"]) == ContentColumns(texts=["aisle"])
    assert detect_columns(items, text=[]).texts == []


def test_one_malformed_embedding_does_not_hide_its_column(spark):
    rows = spark.createDataFrame([(i, [0.5] * (8 if i else 3)) for i in range(100)], ["item_id", "vector"])
    assert detect_columns(rows).embeddings == {"vector": 8}


def test_named_embeddings_of_unequal_lengths_are_refused(items):
    with pytest.raises(recjobs.InputError, match="prices have 5 to 7 numbers"):
        detect_columns(items, items=["prices"])
