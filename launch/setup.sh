#!/usr/bin/env bash
# Sourced by the other scripts: creates .venv in the clone if needed, installs the trainer there and activates it.
# EXTRAS names optional dependencies, such as "[dev]". PYTHON names the interpreter.
# OWN_ENVIRONMENT=1 skips all that, and uses the environment that is active.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
stamp="$root/.venv/installed${EXTRAS:-}"
if [ -z "${OWN_ENVIRONMENT:-}" ]; then
  if [ ! -x "$root/.venv/bin/python" ]; then
    "${PYTHON:-python3}" -m venv "$root/.venv"
  fi
  if [ ! "$stamp" -nt "$root/pyproject.toml" ]; then
    echo "Installing into $root/.venv. The first time takes a few minutes." >&2
    "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --editable "$root${EXTRAS:-}"
    touch "$stamp" "$root/.venv/installed"
  fi
  export PATH="$root/.venv/bin:$PATH"
fi

# torchrun undoes nohup, unless it is told to leave SIGHUP alone.
torchrun_signals() {
  python -I -S -c 'import signal
print("SIGTERM,SIGINT,SIGQUIT" + ("" if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else ",SIGHUP"))'
}

# Prints PROCESSES, or else one for each GPU, or else 1.
processes_per_node() {
  echo "${PROCESSES:-$(python -c 'import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 1)')}"
}
