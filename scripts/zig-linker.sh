#!/bin/bash
# The linker that build-glibc.sh gives rustc: zig's, which links against the glibc named in ZIG_TARGET.
args=()
for arg in "$@"; do
  case $arg in
    # These choose rustc's own lld, or are options that zig does not take.
    -B* | -fuse-ld=* | -Wl,-O1 | -Wl,--fix-cortex-a53-843419) ;;
    *) args+=("$arg") ;;
  esac
done
exec "$ZIG_PYTHON" -m ziglang cc -target "$ZIG_TARGET" "${args[@]}"
