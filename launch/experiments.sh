#!/usr/bin/env bash
# Runs independent experiments side by side, each on its own GPU and its own share of the cores. The rest wait in line.
#   launch/experiments.sh recipe=resnet18 data.path=FOLDER optim.lr=0.03,0.1
#   launch/experiments.sh recipe=lenet -- recipe=tabular seed=1,2
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/setup.sh"
exec python -m trainer experiments "$@"
