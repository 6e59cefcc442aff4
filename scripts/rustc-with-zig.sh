#!/bin/bash
# A RUSTC_WORKSPACE_WRAPPER that links the addon with zig. Cargo's own linker setting would also do that, but it
# compiles every dependency again whenever it changes.
if [[ " $* " == *' --crate-type cdylib '* ]]; then
  exec "$@" -C "linker=$(dirname "$0")/zig-cc.sh"
fi
exec "$@"
