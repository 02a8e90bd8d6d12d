"""Every table that recjobs may write in an output."""

from recjobs.datasets.history_table import HISTORIES
from recjobs.datasets.id_maps import ID_MAPS
from recjobs.publishing.audit_tables import ARCHIVE, METRICS, RUNS
from recjobs.publishing.lineage import DERIVED_OUTPUTS
from recjobs.sources.erasures import ERASURES
from recjobs.storage.output_store import TableSpec
from recjobs.use_cases import USE_CASES


def list_tables() -> list[TableSpec]:
    state_tables = [HISTORIES, *ID_MAPS.values(), ERASURES, DERIVED_OUTPUTS]
    return [*(use_case.table for use_case in USE_CASES), *state_tables, RUNS, METRICS, ARCHIVE]
