#!/bin/bash
# scripts/with-qemu.sh QEMU ROOT COMMAND...
# Runs a command so that it, and all that it starts, can execute arm64 programs, whose libraries are in ROOT/usr.
# It does so in namespaces of its own, so the machine is not changed. Needs root, and Linux 6.7 or later.
set -euo pipefail

if [ "$1" = --inside ]; then
  mount -t binfmt_misc binfmt_misc /proc/sys/fs/binfmt_misc
  # The start of an arm64 ELF file, and which of its bits count.
  magic='\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xb7\x00'
  mask='\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'
  printf '%s' ":arm64:M::$magic:$mask:$2:FP" >/proc/sys/fs/binfmt_misc/register
  # The machine's own files stay on top.
  mount -t overlay overlay -o "lowerdir=/usr:$3/usr" /usr
  exec "${@:4}"
fi

[ "$(id -u)" = 0 ] || { echo "$0 needs root." >&2 && exit 2; }

# Some tests run apps as other users, and only a process outside the namespace can map those into it.
outside=$(readlink /proc/$$/ns/user)
(
  while [ "$(readlink /proc/$$/ns/user)" = "$outside" ]; do sleep 0.05; done
  for map in uid_map gid_map; do echo '0 0 65536' >/proc/$$/$map; done
) &
# shellcheck disable=SC2016
exec unshare --user sh -c \
  'for _ in $(seq 100); do grep -q . /proc/self/gid_map && exec unshare --mount "$@"; sleep 0.05; done; exit 1' \
  with-qemu "$0" --inside "$@"
