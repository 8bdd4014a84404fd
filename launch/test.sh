#!/usr/bin/env bash
# Sets up the environment and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=launch/setup.sh
EXTRAS="[dev]" source "$(dirname "$0")/setup.sh"
cd "$root"
exec pytest -q -n 2 "$@"
