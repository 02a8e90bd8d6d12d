#!/usr/bin/env bash
# Usage: find-python.sh UV VERSION
# Prints the path of an interpreter of that Python version. If the machine has none, installs one in .tools/.
set -euo pipefail
uv=$1 version=$2
prefix="$PWD/.tools/python-$version"
export UV_PYTHON_INSTALL_DIR="$PWD/.tools/pythons"

find_installed() { PYENV_VERSION=$version "$uv" python find --system --no-project "$version" 2>/dev/null; }

if [ -x "$prefix/bin/python" ]; then
  echo "$prefix/bin/python"
elif interpreter=$(find_installed); then
  PYENV_VERSION=$version "$interpreter" -c 'import sys; print(sys.executable)' # resolves a pyenv shim
elif command -v micromamba >/dev/null; then
  micromamba create --yes --quiet --prefix "$prefix" --channel conda-forge "python=$version" >&2
  echo "$prefix/bin/python"
else
  "$uv" python install --no-bin "$version" >&2
  find_installed
fi
