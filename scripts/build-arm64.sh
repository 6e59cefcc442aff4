#!/bin/bash
# scripts/build-arm64.sh [tools|build|pack|test]...
# On x64 Debian or Ubuntu with micromamba: cross-builds the arm64 binary, packs it with the x64 one into artifacts/,
# and runs the core tests on an arm64 Node under qemu. With no argument it takes all four steps.
# PM2_LIFECYCLE_TARBALL names an x64 tarball that is already packed, and TESTS the test files to run.
set -euo pipefail
cd "$(dirname "$0")/.."

glibc=2.28
target=aarch64-unknown-linux-gnu
cache=$PWD/.cache/arm64
binary=$PWD/artifacts/pm2-lifecycle-rs.linux-arm64-gnu.node
tarball=$PWD/artifacts/pm2-lifecycle-rs-$(node -p 'require("./package.json").version').tgz

has_std() {
  [ -d "$(rustc --print target-libdir --target $target)" ]
}

# conda_env NAME ARGUMENT...
conda_env() {
  local prefix=$cache/$1
  shift
  [ ! -e "$prefix/complete" ] || return 0
  rm -rf "$prefix"
  micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge "$@"
  touch "$prefix/complete"
}

tools() {
  mkdir -p "$cache"
  scripts/fetch-zig.sh >/dev/null

  # conda-forge lacks the arm64 standard library of some Rust versions, but has the source.
  local rust
  rust=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
  has_std || conda_env rust "rust=$rust" "rust-src=$rust"

  # Unpacked, because installing the package would register its emulators for the whole machine.
  if [ ! -x "$cache/qemu-aarch64-static" ]; then
    local download
    download=$(mktemp -d)
    chmod 777 "$download" # apt downloads as a user of its own.
    (cd "$download" && apt-get --quiet=2 download qemu-user-static && dpkg-deb --extract ./*.deb .)
    cp "$download/usr/bin/qemu-aarch64-static" "$cache/"
    rm -rf "$download"
  fi

  # Node is pointed at the oldest glibc that we build for, so the tests also show that the binary loads there.
  conda_env patchelf patchelf
  CONDA_OVERRIDE_GLIBC=$glibc conda_env node --platform linux-aarch64 nodejs=20 sysroot_linux-aarch64=$glibc
  local libraries=$cache/node/aarch64-conda-linux-gnu/sysroot/lib64 node=$cache/node/bin/node
  # A new file, since micromamba may have linked this one to its own cache.
  "$cache/patchelf/bin/patchelf" --set-interpreter "$libraries/ld-$glibc.so" \
    --force-rpath --set-rpath "$cache/node/lib:$libraries" --output "$node.patched" "$node"
  chmod +x "$node.patched"
  mv "$node.patched" "$node"
}

build() (
  ZIG=$(scripts/fetch-zig.sh)
  export ZIG ZIG_TARGET=aarch64-linux-gnu.$glibc
  export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=$PWD/scripts/zig-cc.sh
  export CC_aarch64_unknown_linux_gnu=$PWD/scripts/zig-cc.sh AR_aarch64_unknown_linux_gnu=ar
  local cargo=(cargo build)
  if ! has_std; then
    export RUSTC=$cache/rust/bin/rustc RUSTC_BOOTSTRAP=1 CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER=cc
    cargo=("$cache/rust/bin/cargo" build '-Zbuild-std=std,panic_abort')
  fi
  "${cargo[@]}" --locked --release --lib --target $target --target-dir "$cache/target"
  mkdir -p artifacts
  cp "$cache/target/$target/release/libpm2_lifecycle_rs.so" "$binary"
  scripts/check-glibc.sh "$binary" $glibc
)

# The arm64 binary stays out of the checkout's root, where a later `npm pack` would ship it stale.
pack() {
  local x64=${PM2_LIFECYCLE_TARBALL:-} files=$cache/pack
  rm -rf "$files"
  mkdir -p "$files"
  if [ -z "$x64" ]; then
    npm pack --loglevel=error --pack-destination "$files" >/dev/null
    x64=$files/$(basename "$tarball")
  fi
  tar -xzf "$x64" -C "$files"
  scripts/check-glibc.sh "$files"/package/*.linux-x64-gnu.node $glibc
  cp "$binary" "$files/package/"
  tar -czf "$tarball" -C "$files" package
  rm -rf "$files"
  echo "Packed $tarball"
}

# The last release has no arm64 binary, so the tests that start from it are left out.
core_tests() {
  local files
  read -rd '' -a files <<<"${TESTS:-$(grep -L "'previous'\|releasedTarball" __test__/*.test.js)}" || true
  scripts/install-servers.sh
  PM2_LIFECYCLE_TARBALL=$tarball scripts/with-qemu.sh "$cache/qemu-aarch64-static" \
    "$cache/node/bin/node" scripts/e2e.js --core "${files[@]}"
}

[ $# -gt 0 ] || set -- tools build pack test
for step in "$@"; do
  case $step in
    tools) tools ;;
    build) build ;;
    pack) pack ;;
    test) core_tests ;;
    *) echo "Unknown step $step. The steps are tools, build, pack and test." >&2 && exit 2 ;;
  esac
done
