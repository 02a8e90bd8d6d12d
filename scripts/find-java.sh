#!/usr/bin/env bash
# Prints the home of a Java 17 or 21, the releases that Spark 4.0 runs on. If the machine has none, installs one in .tools/.
set -euo pipefail
prefix="$PWD/.tools/java-21"
default_home=$(java -XshowSettings:properties -version 2>&1 | sed -n 's/^ *java.home = //p' || true)

for home in "${JAVA_HOME:-}" "$default_home" /usr/lib/jvm/* /Library/Java/JavaVirtualMachines/*/Contents/Home "$prefix/lib/jvm"; do
  if grep -Eqs '^JAVA_VERSION="(17|21)[."]' "$home/release"; then
    echo "$home"
    exit
  fi
done
if ! command -v micromamba >/dev/null; then
  echo "Spark 4.0 requires Java 17 or 21. Install one and point JAVA_HOME at it, or install micromamba." >&2
  exit 1
fi
micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge openjdk=21 >&2
echo "$prefix/lib/jvm"
