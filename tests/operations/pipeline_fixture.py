"""Small sources and an output that tests modify, with the expected tables computed in pandas."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
from deltalake import DeltaTable

import recjobs
from recjobs.manifests.live import require_live
from recjobs.manifests.run_store import RunStore
from recjobs.publishing.inputs import build_prepared_inputs, build_updated_inputs, open_sources
from recjobs.sources.change_set import ALL_USERS
from recjobs.storage.materialization import use_temp_directory
from recjobs.storage.output_store import OutputStore
from recjobs.use_cases import RECOMMENDATIONS
from tests import delta_helpers, synthetic_data
from tests.synthetic_data import DAY, START

MAX_EVENTS, TOP_N = 14, 10


class Pipeline:
    def __init__(self, spark, directory):
        self.spark, self.directory = spark, directory
        self.events, self.items, self.output = directory / "events", directory / "items", directory / "output"
        self.settings = {
            "events": self.events,
            "items": self.items,
            "output": self.output,
            "models": ["mind", "item_knn"],
            "top_n": TOP_N,
            "rules.eligible": "in_stock",
            "history.max_events": MAX_EVENTS,
            "training.max_steps": 60,
        }

    def create(self):
        events = synthetic_data.to_events(synthetic_data.generate_log(user_count=400))
        delta_helpers.write_table(self.events, events, feed=True)
        self.write_items()
        self.first_run = self.run()
        self.save_state("first run")
        return self

    def save_state(self, name):
        shutil.copytree(self.directory, self.directory.with_name(name))

    def reset(self, name="first run"):
        """Restore the files that `save_state` copied."""
        shutil.rmtree(self.directory)
        shutil.copytree(self.directory.with_name(name), self.directory)
        delta_helpers.clear_log_cache(self.spark)
        return self

    def run(self, **overrides):
        return recjobs.run(self.spark, **self.settings | overrides)

    def refresh(self, **flags):
        return recjobs.refresh(self.spark, self.output, **flags)

    def get_status(self):
        return recjobs.status(self.spark, self.output)

    def write_items(self, out_of_stock=(), new_count=0):
        ids = np.arange(200 + new_count)
        aisles = np.where(ids < 200, ids // 25, ids % 8)
        rows = {"item_id": ids, "aisle": aisles, "brand": ids % 3, "in_stock": ~np.isin(ids, out_of_stock)}
        delta_helpers.write_table(self.items, pd.DataFrame(rows))

    def append_events(self, user_ids, item_ids, day):
        """Each event gets a distinct time, so that pandas can determine their order."""
        rows = pd.DataFrame({"user_id": pd.array(user_ids, "Int64"), "item_id": item_ids})
        offsets = np.random.default_rng(DeltaTable(self.events).version()).choice(10**9, len(rows), replace=False)
        events = synthetic_data.to_events(rows.assign(time=START + int(day * DAY) + offsets))
        delta_helpers.write_table(self.events, events, "append")

    def execute_sql(self, statement):
        """`EVENTS` and `RECOMMENDATIONS` stand for those tables."""
        tables = {"EVENTS": self.events, "RECOMMENDATIONS": self.output / "recommendations"}
        for name, path in tables.items():
            statement = statement.replace(name, f"delta.`{path}`")
        self.spark.sql(statement)

    def read_table(self, name="recommendations"):
        return delta_helpers.read_table(self.output / name)

    def read_lists(self):
        return delta_helpers.to_lists(self.read_table())

    def get_live(self):
        return require_live(RunStore(OutputStore(self.spark, str(self.output))))

    def read_histories(self):
        """Return each user's retained and seen items from `histories`, and the users of the id map."""
        rows, item_ids = self.read_table("histories"), self.read_table("item_ids").set_index("item_index").item_id
        return {
            "item_ids": {row.user_id: row.item_ids for row in rows.itertuples()},
            "seen_items": {row.user_id: set(item_ids[row.seen_indices]) for row in rows.itertuples()},
            "user_ids": set(self.read_table("user_ids").dropna().user_id),
        }

    def compute_expected_histories(self):
        """Return what `read_histories` must return, from the event table."""
        events = delta_helpers.read_table(self.events).dropna().drop_duplicates().sort_values("timestamp")
        histories = {user: list(items) for user, items in events.groupby("user_id").item_id}
        return {
            "item_ids": {user: items[-MAX_EVENTS:] for user, items in histories.items()},
            "seen_items": {user: set(items) for user, items in histories.items()},
            "user_ids": set(histories),
        }

    def assert_histories_match_source(self):
        assert self.read_histories() == self.compute_expected_histories()

    def take_snapshot(self, **observations):
        """Return the current rows, lists and histories with `observations`, for assertions after later changes."""
        rows = self.read_table()
        return SimpleNamespace(
            rows=rows,
            lists=delta_helpers.to_lists(rows),
            histories=self.read_histories(),
            expected_histories=self.compute_expected_histories(),
            **observations,
        )

    def score_all_users(self):
        """Return every user's list under the live model, computed from the source versions of the live publication."""
        live, output = self.get_live(), OutputStore(self.spark, str(self.output))
        if live.manifest.published_by == "run":
            inputs = build_prepared_inputs(output, live.run)
        else:
            sources = open_sources(output, live.run, live.manifest.sources)
            with use_temp_directory(live.run.directory):
                inputs, _ = build_updated_inputs(output, live.run, sources, ALL_USERS, live.head)
        return delta_helpers.to_lists(RECOMMENDATIONS.build_rows(inputs).toArrow().to_pandas())

    def find_tables_with_user(self, user_id, output=None):
        logs = (output or self.output).glob("*/_delta_log")
        tables = {log.parent.name: delta_helpers.read_table(log.parent) for log in logs}
        columns = {name: ["user_id", "neighbor_id"] if name == "user_neighbors" else ["user_id"] for name in tables}
        return {name for name, rows in tables.items() if (rows.filter(columns[name]) == user_id).any(axis=None)}
