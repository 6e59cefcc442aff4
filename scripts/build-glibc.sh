#!/bin/bash
# Builds this Linux host's release binary so that it loads on glibc 2.28, checks that, and leaves it in
# artifacts/. Only the last link differs from `npm run build`, so the two share their compiled dependencies.
set -euo pipefail
cd "$(dirname "$0")/.."

glibc=2.28
target=$(uname -m)-unknown-linux-gnu
binary=artifacts/pm2-lifecycle-rs.linux-$(node -p process.arch)-gnu.node

ZIG_PYTHON=$(scripts/python-env.sh zig ziglang==0.17.1)/python
ZIG_TARGET=$(uname -m)-linux-gnu.$glibc
export ZIG_PYTHON ZIG_TARGET

cargo rustc --locked --release --target "$target" --lib -- -C "linker=$PWD/scripts/zig-linker.sh"
mkdir -p artifacts
cp "${CARGO_TARGET_DIR:-target}/$target/release/libpm2_lifecycle_rs.so" "$binary"

scripts/check-glibc.sh "$binary" $glibc
NAPI_RS_NATIVE_LIBRARY_PATH=$PWD/$binary node cli.js --version
