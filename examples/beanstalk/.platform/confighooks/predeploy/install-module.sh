#!/bin/bash
# A deployment that changes only the configuration, such as CLAIM_STORE, runs these hooks and not the others.
exec "$(dirname "$0")/../../hooks/predeploy/install-module.sh"
