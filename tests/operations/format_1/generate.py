"""Writes this directory's fixture. It must run on a checkout of aa11d0f, the release of format 1:

    git worktree add /tmp/format-1 aa11d0f && make -C /tmp/format-1 install
    /tmp/format-1/.venv/bin/python tests/operations/format_1/generate.py

`lake.tar.xz` holds source tables and three outputs. `expected.json` holds what that release does with them next.
"""

import json
import shutil
import tarfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
from deltalake import DeltaTable, write_deltalake

import recjobs
from recjobs import cli, session

FIXTURE_DIRECTORY = Path(__file__).parent
LAKE = Path("/tmp/recjobs-format-1")
USER_COUNT, ITEM_COUNT, AISLE_SIZE = 500, 120, 20
SMALL_MODELS = {f"{name}.dimensions": 4 for name in ("mind", "sasrec", "als", "attrec", "cmn")} | {"rbm.hidden": 8}
SMALL_MODELS |= {"user_knn.neighbors": 2, "item_knn.neighbors": 15, "history.users_per_item": 30}

rng = np.random.default_rng(0)


def append_events(user_ids, first_day, last_day):
    """Append one event for each entry of `user_ids`, in the aisle that the user prefers."""
    user_ids = np.asarray(user_ids)
    item_ids = user_ids % (ITEM_COUNT // AISLE_SIZE) * AISLE_SIZE + rng.binomial(AISLE_SIZE - 1, 0.5, len(user_ids))
    item_ids = np.where(rng.random(len(user_ids)) < 0.3, rng.integers(ITEM_COUNT, size=len(user_ids)), item_ids)
    seconds = rng.integers(first_day * 86_400, last_day * 86_400, len(user_ids))
    times = pd.to_datetime(1_700_000_000 + seconds, unit="s", utc=True).astype("datetime64[us, UTC]")
    rows = pd.DataFrame({"user_id": user_ids, "item_id": item_ids, "timestamp": times})
    write_deltalake(LAKE / "events", rows, mode="append")


def read_lists(output):
    """Return the rows of every tenth user, as lists of (user_id, rank, item_id, source, because_of, score)."""
    rows = DeltaTable(LAKE / output / "recommendations").to_pandas().query("user_id % 10 == 0")
    rows = rows.sort_values(["user_id", "rank"])[["user_id", "rank", "item_id", "source", "because_of", "score"]]
    return json.loads(rows.to_json(orient="values", double_precision=4))


def main():
    shutil.rmtree(LAKE, ignore_errors=True)
    spark = session.embedded(extra=session.SMALL)
    item_ids = np.arange(ITEM_COUNT + 2)
    items = {"item_id": item_ids, "aisle": item_ids // AISLE_SIZE % 6, "in_stock": item_ids != 7}
    write_deltalake(LAKE / "items", pd.DataFrame(items | {"title": [f"Product {item}" for item in item_ids]}))
    append_events(np.repeat(np.arange(USER_COUNT), 9), 0, 100)
    settings = {"events": LAKE / "events", "items": LAKE / "items", "top_n": 5, "training.max_steps": 40}
    settings |= SMALL_MODELS | {"blend.trees": 10, "rules.eligible": "in_stock", "rules.seen_for": "60d"}

    first_run = recjobs.run(spark, output=LAKE / "main", **settings)
    assert "ranker fitted" in first_run.fits["blend"].choice
    append_events(range(0, 300, 3), 100, 101)
    second_run = recjobs.run(spark, output=LAKE / "main", **settings)
    append_events(range(0, 100, 5), 101, 102)
    recjobs.refresh(spark, LAKE / "main")
    recjobs.publish(spark, LAKE / "email", LAKE / "main", top_n=3)

    # An interrupted run: the models have checkpoints, and none has a training result.
    interrupted = ["--output", str(LAKE / "interrupted")]
    overrides = [f"--set={key}={value}" for key, value in SMALL_MODELS.items()]
    overrides += ["--set=models=attrec,cmn,rbm", "--set=training.max_steps=20", "--set=top_n=5"]
    overrides += ["--set=training.checkpoint_every=0.001s", "--set=blend.trees=0"]
    cli.main(["prepare", "--events", str(LAKE / "events"), *interrupted, *overrides])
    with mock.patch("recjobs.pipeline.train.evaluate", side_effect=KeyboardInterrupt), suppress(SystemExit):
        cli.main(["train", *interrupted])
    for name in ("attrec", "cmn", "blend"):
        next(LAKE.glob(f"interrupted/_recjobs/*/training/{name}.json")).unlink()

    append_events([*range(0, 400, 20), USER_COUNT], 102, 103)
    with tarfile.open(FIXTURE_DIRECTORY / "lake.tar.xz", "w:xz") as archive:
        for path in sorted(LAKE.rglob("*")):
            if path.is_file() and path.suffix not in (".crc", ".html"):  # checksums and pages can be recreated
                archive.add(
                    path, path.relative_to(LAKE), filter=lambda entry: entry.replace(uname="", gname="", deep=False)
                )

    expected = {"root": str(LAKE), "run_ids": [first_run.run_id, second_run.run_id]}
    expected["settings"] = {key: value for key, value in settings.items() if key not in ("events", "items")}
    expected["status"] = recjobs.status(spark, LAKE / "main").model_dump(mode="json")
    expected["explain"] = recjobs.explain(spark, LAKE / "main", 10)
    for output in ("main", "email"):
        refreshed_users = recjobs.refresh(spark, LAKE / output).users
        expected[f"refresh_{output}"] = {"users": refreshed_users, "rows": read_lists(output)}
    recjobs.rollback(spark, LAKE / "main")
    expected["rollback"] = read_lists("main")
    cli.main(["train", *interrupted])
    cli.main(["publish", *interrupted])
    expected["interrupted"] = read_lists("interrupted")
    (FIXTURE_DIRECTORY / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    main()
