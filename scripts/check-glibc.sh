#!/bin/bash
# scripts/check-glibc.sh BINARY VERSION
# Fails unless that version of glibc has every symbol that the binary needs.
set -euo pipefail
binary=$1
allowed=$2

newest=$(readelf --version-info --wide "$binary" | grep -o 'GLIBC_[0-9][0-9.]*' | cut -d_ -f2 | sort -V | tail -1)
if [ "$(printf '%s\n' "$newest" "$allowed" | sort -V | tail -1)" != "$allowed" ]; then
  echo "$binary needs glibc $newest, which is newer than $allowed:" >&2
  nm --dynamic --undefined-only "$binary" | grep -F "@GLIBC_$newest" >&2
  exit 1
fi

# A function that the old glibc lacks does not fail the link of a shared library: it is left without a version.
unresolved=$(nm --dynamic --undefined-only "$binary" | awk '$1 == "U" && $2 !~ /@|^(napi|node_api)_/ { print $2 }')
if [ -n "$unresolved" ]; then
  printf '%s needs symbols that glibc %s lacks:\n%s\n' "$binary" "$allowed" "$unresolved" >&2
  exit 1
fi

echo "$binary needs glibc $newest at most"
