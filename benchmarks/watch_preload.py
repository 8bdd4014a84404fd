"""The sitecustomize of a process that benchmarks/watch_examples.py starts ahead of its turn.

It imports the script's libraries and then sleeps until it is sent the script's arguments. Python reads the script only
after that, so a fix to either can be chosen meanwhile.
"""

import importlib
import json
import os
import sys
from pathlib import Path

VARIABLE = "WATCH_PRELOAD"  # the modules' names
PROGRAM = "WATCH_PRELOAD_IN"  # the name of the Python file whose process waits. Its launchers must not.
READY = "preloaded"  # a file in the process's folder


def wait_for_turn() -> None:
    for name in os.environ.pop(VARIABLE).split():  # Its children must not wait too.
        importlib.import_module(name)
    Path(READY).touch()
    sys.argv[1:] = json.loads(sys.stdin.readline())


if VARIABLE in os.environ and Path(sys.argv[0]).name == os.environ[PROGRAM]:
    try:
        wait_for_turn()
    except Exception as error:  # Python would only print it, and run the script without its arguments.
        print(f"Preloading failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
