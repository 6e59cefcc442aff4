#!/bin/bash
# A C compiler and linker for the processor and glibc named in ZIG_TARGET. ZIG is what fetch-zig.sh printed.
args=()
for arg in "$@"; do
  case $arg in
    # These choose rustc's own lld, or are options that zig does not take.
    -B* | -fuse-ld=* | --target=* | -Wl,-O1 | -Wl,--fix-cortex-a53-843419) ;;
    *) args+=("$arg") ;;
  esac
done
exec "$ZIG" cc -target "$ZIG_TARGET" "${args[@]}"
