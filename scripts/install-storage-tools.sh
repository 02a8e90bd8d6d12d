#!/usr/bin/env bash
# Installs Azurite, Hadoop's mini cluster and its Azure connector for tests/storage in .tools/, and prints the directory.
# The jars are for the Hadoop version of the Spark in SPARK_HOME.
set -euo pipefail
hadoop_version=$(basename "$SPARK_HOME"/jars/hadoop-client-api-*.jar .jar)
hadoop_version=${hadoop_version##*-}
prefix="$PWD/.tools/storage-$hadoop_version"

if [[ ! -x "$prefix/node_modules/.bin/azurite-blob" ]]; then
  if ! command -v npm >/dev/null; then
    echo "tests/storage installs Azurite from npm. Install Node.js." >&2
    exit 1
  fi
  npm install --silent --no-audit --no-fund --ignore-scripts --prefix "$prefix" azurite@3.38.0 >&2
fi
for artifact in hadoop-azure hadoop-client-minicluster; do
  if [[ ! -d "$prefix/$artifact" ]]; then
    "$(dirname "$0")/fetch-jars.sh" "org.apache.hadoop:$artifact:$hadoop_version" "$prefix/$artifact" >&2
  fi
done
echo "$prefix"
