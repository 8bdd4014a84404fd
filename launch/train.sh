#!/usr/bin/env bash
# Sets up the environment and trains on every GPU of this host, or on the CPU: launch/train.sh recipe=NAME [key=value ...]
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/setup.sh"
processes=$(python -c 'import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 1)')
case " $* " in *" strategy=dp "* | *" strategy=single "* | *" devices="*) processes=1 ;; esac
if [ "$processes" = 1 ]; then
  exec python -m trainer "$@"
fi
exec torchrun --standalone --nproc-per-node="$processes" -m trainer "$@"
