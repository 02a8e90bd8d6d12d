"""Format 1 run records, publications and reports, as the JSON of their format 2 models.

Format 1 kept a run in one `run.json`. It kept a publication in the `userMetadata` of its commit, the last publication
of a replaced run in `retired.json`, and the completion of the derived tables in `settled`.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from recjobs.errors import InputError
from recjobs.migrations.keys import rename_keys
from recjobs.migrations.training import upgrade_training_result
from recjobs.migrations.weights import upgrade_options
from recjobs.runtime import filesystem

type Document = dict[str, Any]
type IdentityLookup = Callable[[str], tuple[str, int]]
"""Returns the id and the creation time of the table that is now at a location."""

_CLOCK_TOLERANCE_US = 2_000_000  # object stores round commit times to seconds
_DATASET_KEYS = {"folder": "directory", "users": "user_count", "items": "item_count", "levels": "rating_levels"}
_DATASET_KEYS |= {"spans": "has_seen_durations"}
_DATA_KEYS = {"models": "model_names", "liked_from": "min_positive_rating", "frontier": "watermark_us"}
_DATA_KEYS |= {"newest": "newest_event_us", "cold": "cold_start", "warm_from": "warm_start_run_id"}
_DATA_KEYS |= {"histories": "history_version", "maps": "id_map_output"}


def upgrade_run(run: Document, get_identity: IdentityLookup = lambda _: ("", 0)) -> Document:
    """Return the records of a `RunManifest`."""
    counts, seconds, stage = run["counts"], run["seconds"], run["stage"]
    spec = {key: run[key] for key in ("format", "run_id", "output", "started_at")}
    spec["settings"] = {
        key: upgrade_options(key, value) if isinstance(value, dict) else value for key, value in run["settings"].items()
    }
    spec |= {"recjobs_version": run["recjobs"], "origin": run["copy_of"] and (run["copy_of"], run["maps"])}
    spec["mode"] = "evaluate" if stage == "evaluated" else "publish" if run["swept"] else "dry run"
    records: Document = {"spec": spec | {"sources": _upgrade_sources(run["sources"], get_identity)}}
    if run["census"]:
        records["unfinished_profile"] = {
            "row_count": counts["rows"],
            "rejected_counts": {key[11:]: count for key, count in counts.items() if key.startswith("set aside: ")},
            "time_range_us": run["span"],
            "last_time_us": run["frontier"],
            "anonymous_event_count": counts["anonymous events"],
            "counts": _upgrade_counts(run["census"] | {key: counts[key] for key in ("events", "users", "items")}),
        }
    if stage != "started":
        split = rename_keys(run["dataset"]["split"], {"ends": "ends_us", "window": "window_us"})
        records["data"] = {new: run[old] for old, new in _DATA_KEYS.items()} | {
            "dataset": rename_keys(run["dataset"], _DATASET_KEYS) | {"split": split},
            "snapshot": run["shelf"] and {"path": f"shelves/{run['shelf']['name']}", "now_us": run["shelf"]["now"]},
            "profile": records.pop("unfinished_profile"),
            "promoted_counts": run["copy_of"] and _upgrade_counts(run["census"]),
            "seconds": seconds.get("prepare", 0),
        }
    if stage not in ("started", "prepared"):
        results = {name: upgrade_training_result(result) for name, result in run["fits"].items()}
        records["models"] = {"published_model": run["model"], "results": results, "seconds": seconds.get("train", 0)}
        is_own = not run["copy_of"]  # a promoted run stored the metrics of its origin, under other rules
        evaluation = {"metrics": run["metrics"], "in_sample_ndcg": run["rehearsal"]} if is_own else {"metrics": []}
        records["evaluation"] = evaluation | {"seconds": seconds.get("evaluate", 0)}
    records["gate"] = {"checks": run["verdict"], "previous_run_id": run["replaced"]}
    if stage == "published":
        list_counts = {key: counts[key] for key in ("lists", "short lists", "recommendations", "back-filled")}
        records["result"] = {"counts": list_counts, "seconds": seconds.get("publish", 0)}
    return records


def read_publication(
    run_directory: str, metadata: Document, generated_at_us: int, table: str, get_identity: IdentityLookup
) -> tuple[Document, bool]:
    """Return the live `PublicationManifest` of a format 1 run, and whether its derived tables are complete.

    Without the `metadata` of its commit, that is the run's first publication.
    """

    def upgrade(publication: Document) -> Document:
        return {
            "run_id": publication["run_id"],
            "published_by": publication.get("by", "run"),
            "sources": _upgrade_sources(publication["sources"], get_identity),
            "source_counts": _upgrade_counts(publication["census"]),
            "newest_event_us": publication["newest"],
            "generated_at_us": generated_at_us,
            "created_at": generated_at_us / 1e6,
        }

    run, work_directory, restore_points = _read_json(f"{run_directory}/run.json"), run_directory.rsplit("/", 1)[0], []
    for name in reversed(filesystem.list_names(work_directory)):
        if name != run["run_id"] and filesystem.exists(path := f"{work_directory}/{name}/retired.json"):
            retired, other = _read_json(path), _read_json(f"{work_directory}/{name}/run.json")
            if other["output"] == run["output"] or not (other["settings"]["work_dir"] or run["settings"]["work_dir"]):
                table_id = get_identity(table)[0] if metadata else ""  # a clone has other version numbers
                version = {"table": table, "table_id": table_id, "version": retired["version"]}
                restore_points.append({"manifest": upgrade(retired["publication"]), "table_version": version})
    settled = filesystem.exists(path := f"{run_directory}/settled") and filesystem.read_bytes(path).decode()
    manifest = upgrade(metadata if "edition" in metadata else run) | {"restore_points": restore_points}
    return manifest, settled == metadata.get("edition")


def find_work_directories(metadata: Document) -> list[str]:
    """Return the work directory that a commit to `recommendations` or `histories` names, if any."""
    return [metadata[key].rsplit("/", 1)[0] for key in ("folder", "prepared") if metadata.get(key)]


def find_promoted_outputs(origin: str, work_directory: str) -> set[str]:
    """Format 1 did not record a promotion in its origin. Return those in its work directory or in sibling outputs."""
    directories, outputs = [work_directory], set()
    if work_directory.endswith("/_recjobs"):
        with suppress(OSError):
            parent = work_directory.rsplit("/", 2)[0]
            directories = [f"{parent}/{name}/_recjobs" for name in filesystem.list_names(parent)]
    for directory in directories:
        with suppress(OSError, ValueError):
            paths = filter(
                filesystem.exists, (f"{directory}/{name}/run.json" for name in filesystem.list_names(directory))
            )
            outputs |= {run["output"] for run in map(_read_json, paths) if run.get("maps") == origin}
    return outputs


def upgrade_report(report: Document) -> Document:
    """Return a `ReportContent`. A current one is returned unchanged."""
    if "spec" in report["run"]:
        return report
    runs = {
        key: report[key] and upgrade_run(report[key]) | {"directory": report[key]["folder"]}
        for key in ("run", "before")
    }
    samples = [rename_keys(sample, {"key": "user_hash", "offers": "recommendations"}) for sample in report["samples"]]
    return rename_keys(report | runs, {"before": "previous_run", "bias": "popularity_bias"}) | {"samples": samples}


def _upgrade_sources(sources: Document, get_identity: IdentityLookup) -> Document:
    """Format 1 stored a version's commit time. It belongs to the present table unless that was created later."""
    versions = {}
    for key, source in sources.items():
        table_id, created_at_us = get_identity(source["table"])
        is_same_table = created_at_us <= source["committed"] + _CLOCK_TOLERANCE_US
        versions[key] = {"table": source["table"], "version": source["version"], "table_id": table_id * is_same_table}
    return versions


def _upgrade_counts(stored: dict[str, int]) -> Document:
    counts: Document = {"table_rows": {}, "eligible_items": {}}
    for label, count in stored.items():
        if match := re.fullmatch(r"rows of the (.+) table", label):
            counts["table_rows"][match[1]] = count
        elif match := re.fullmatch(r'items that meet rules\.eligible = "(.*)"', label, re.DOTALL):
            counts["eligible_items"][match[1]] = count
        elif label in ("events", "users", "items"):
            counts[label] = count
        else:
            raise InputError(f'A stored run has the unknown source count "{label}". Publish to a new output.')
    return counts


def _read_json(path: str) -> Document:
    return json.loads(filesystem.read_bytes(path))
