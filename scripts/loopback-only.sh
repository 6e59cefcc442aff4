#!/bin/sh
# Runs a command in a network namespace that has only loopback. The tests point every cloud address at
# a stand-in; this is a second guard. It needs root on Linux: elsewhere the command runs as it is.
if command -v ip >/dev/null && unshare --net true 2>/dev/null; then
  exec unshare --net sh -c 'ip link set lo up && exec "$@"' loopback-only "$@"
fi
exec "$@"
