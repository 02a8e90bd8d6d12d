#!/usr/bin/env bash
# Installs SeaweedFS and bubblewrap for tests/hosts in .tools/, and prints the directory of their executables.
set -euo pipefail
prefix="$PWD/.tools/hosts"

if [[ ! -x "$prefix/bin/weed" || ! -x "$prefix/bin/bwrap" ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "tests/hosts installs SeaweedFS and bubblewrap from conda-forge. Install micromamba." >&2
    exit 1
  fi
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge seaweedfs bubblewrap >&2
fi
echo "$prefix/bin"
