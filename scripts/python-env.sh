#!/bin/bash
# scripts/python-env.sh NAME PIP_ARGUMENT...
# Keeps a Python environment with those packages in .cache/, and prints its bin directory.
set -euo pipefail

directory=$(cd "$(dirname "$0")/.." && pwd)/.cache/python/$1
shift
[ -x "$directory/bin/pip" ] || python3 -m venv "$directory" >&2
"$directory/bin/pip" install --quiet --disable-pip-version-check "$@" >&2
echo "$directory/bin"
