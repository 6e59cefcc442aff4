#!/bin/bash
# Keeps zig, as its makers publish it on PyPI, in .cache/, and prints its path. Needs Python 3 with pip or venv.
set -euo pipefail
cd "$(dirname "$0")/.."

version=0.17.1
directory=$PWD/.cache/zig-$version

if [ ! -d "$directory" ]; then
  echo "Fetching zig $version, to link against glibc 2.28" >&2
  mkdir -p .cache
  draft=$(mktemp -d "$directory.XXXXXX")
  trap 'rm -rf "$draft"' EXIT
  python=python3
  if ! python3 -m pip --version >/dev/null 2>&1; then
    python3 -m venv "$draft/venv" >&2
    python=$draft/venv/bin/python
  fi
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check --retries 1 --only-binary :all: \
    --target "$draft/files" "ziglang==$version" >&2
  mv "$draft/files/ziglang" "$directory"
fi

"$directory/zig" version >/dev/null
echo "$directory/zig"
