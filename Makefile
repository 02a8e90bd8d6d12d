PYTHON ?= python3
BIN := .venv/bin
UV := .tools/uv/bin/uv
# The Python version of Databricks runtimes. implicit, a peer in the benchmarks, has no wheel for 3.15.
OLDEST_PYTHON := 3.12

.PHONY: install demo test test-operations test-cluster test-hosts test-storage test-oldest lint lock benchmark-env peers-env check-java

install: check-java .venv/installed

demo: install
	$(BIN)/recjobs demo

test: install
	$(BIN)/pytest -n 2 --dist loadfile

# One output over several days: refreshes, warm runs, rollbacks, maintenance, crashes and format migration.
test-operations: install
	$(BIN)/pytest -n 2 --dist loadgroup tests/operations

# Separate executor processes, Spark Connect, serverless restrictions and an S3 server, all on loopback.
test-cluster: install
	$(BIN)/pytest tests/cluster

# A standalone cluster in network namespaces, on S3, with hosts killed. It needs root, and is too slow for CI.
test-hosts: install
	$(BIN)/pytest tests/hosts

# HDFS as the default file system, and Azure Blob Storage. It is too slow for CI.
test-storage: install
	$(BIN)/pytest tests/storage

# The oldest supported Python, Spark, pyarrow and torch. petastorm works with no newer Spark or pyarrow.
test-oldest: .venv-oldest/installed
	JAVA_HOME=$$(scripts/find-java.sh) && export JAVA_HOME && \
	.venv-oldest/bin/pytest -n 2 --dist loadfile tests/oldest tests/test_models.py tests/test_ingest*.py \
		tests/test_delta_table.py tests/operations/test_promotion.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins the development environment to the newest release of each library.
lock: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-annotate --python-version $$(cat .python-version) \
		--custom-compile-command "make lock" --extra dev --output-file requirements/dev.txt pyproject.toml

benchmark-env: check-java .venv-benchmarks/installed

peers-env: check-java .venv-peers/installed

# Runs first, so that a missing JVM is reported before the installs.
check-java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version 2>&1 | grep -Eq 'version "(1[7-9]|[2-9][0-9])' || \
		{ echo "Spark requires Java 17 or newer. Install it, or point JAVA_HOME at it." >&2; exit 1; }

$(UV):
	$(PYTHON) -m venv .tools/uv
	.tools/uv/bin/pip install --quiet uv

.venv/installed: pyproject.toml requirements/dev.txt | $(UV)
	$(UV) venv --quiet --clear --seed --python "$$($(PYTHON) -c 'import sys; print(sys.executable)')" .venv
	$(UV) pip install --quiet --compile-bytecode --python .venv --constraint requirements/dev.txt --editable ".[dev]"
	@touch $@

.venv-oldest/installed: requirements/oldest.txt
.venv-oldest/installed: PACKAGES := --constraint requirements/oldest.txt --editable ".[petastorm,test]"
.venv-benchmarks/installed: PACKAGES := --editable ".[benchmarks]"
.venv-peers/installed: PACKAGES := --editable ".[peers]"

.venv-%/installed: pyproject.toml | $(UV)
	$(UV) venv --quiet --clear --python "$$(scripts/find-python.sh $(UV) $(OLDEST_PYTHON))" $(@D)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) $(PACKAGES)
	@touch $@
