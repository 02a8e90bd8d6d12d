#!/usr/bin/env bash
# Usage: fetch-jars.sh COORDINATES DIRECTORY
# Downloads comma-separated Maven coordinates and their dependencies into DIRECTORY, with the Spark in SPARK_HOME.
# Put "DIRECTORY/*" in SPARK_DIST_CLASSPATH, which follows Spark's jars: Delta depends on older versions of some.
set -euo pipefail
mkdir -p "$(dirname "$2")"
ivy_directory=$(mktemp -d "$2.XXXXXX")
trap 'rm -rf "$ivy_directory"' EXIT

touch "$ivy_directory/empty.py"
"$SPARK_HOME/bin/spark-submit" --packages "$1" --conf "spark.jars.ivy=$ivy_directory" "$ivy_directory/empty.py"
mv "$ivy_directory/jars" "$2"
