"""Python imports this at its start, in every process of a watched script. It waits for the script to begin training.

It leaves the name `trainer` alone until then, since many projects have a trainer.py of their own.
"""

import atexit
import functools
import importlib
import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
import traceback
import weakref
from types import ModuleType
from typing import Any

HERE = os.path.dirname(os.path.abspath(__file__))
PACKAGE = os.path.dirname(os.path.dirname(HERE))
NO_STEPS = (
    "note: watch saw no step of a torch.optim optimizer, so it has nothing to report. "
    "A loop that updates its weights by hand needs trainer.Monitor. "
    "If another Python does the training, install the trainer there, and run watch with that one."
)
_built_at: Any = weakref.WeakKeyDictionary()  # for each DataLoader, the stack of (file, line) that built it
_is_tracking = False


def _main() -> None:
    watch = json.loads(os.environ.get("TRAINER_WATCH", "{}"))
    if watch.get("prefix") == sys.prefix:  # Another environment's Python may lack what the trainer needs.
        import wrapt

        wrapt.register_post_import_hook(_wait_for_training, "torch")
        if watch["launcher"] == (os.getpid() if os.name == "posix" else os.getppid()):
            atexit.register(_say_if_nothing_trained, watch["options"]["shared_folder"], os.getpid())
    _run_hidden_sitecustomize()


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first of that name, and the environment may have its own."""
    others = [folder for folder in sys.path if os.path.abspath(folder) != HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def _say_if_nothing_trained(shared_folder: str, pid: int) -> None:
    if os.getpid() != pid:  # A forked child inherits the registration.
        return
    if os.path.exists(shared_folder):
        shutil.rmtree(shared_folder, ignore_errors=True)
    elif os.environ.get("RANK", "0") == "0" and not hasattr(sys, "last_value"):
        print(NO_STEPS, file=sys.stderr)


def _wait_for_training(torch: Any) -> None:
    """Loading the monitor takes seconds, which a spawned loader worker would lose at every epoch."""
    _note_where_built(torch.utils.data.DataLoader)
    _start_on_call(torch.utils.data.DataLoader, "__iter__")
    _start_on_call(torch.optim.Optimizer, "__init__")


def _note_where_built(loader_class: Any) -> None:
    build = loader_class.__init__

    @functools.wraps(build)
    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        build(self, *arguments, **options)
        if self.__hash__:
            callers = traceback.walk_stack(sys._getframe(1))
            _built_at[self] = [(frame.f_code.co_filename, line) for frame, line in callers]

    loader_class.__init__ = __init__


def _start_on_call(owner: Any, name: str) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def trigger(*arguments: Any, **options: Any) -> Any:
        if _is_tracking or sys.modules["torch"].utils.data.get_worker_info() is not None:
            return original(*arguments, **options)
        _start_tracking()
        method = getattr(owner, name)
        is_wrapped_again = getattr(method, "__wrapped__", None) is trigger  # by tracking
        return (method if is_wrapped_again else original)(*arguments, **options)

    setattr(owner, name, trigger)


def _start_tracking() -> None:
    global _is_tracking
    _is_tracking = True
    try:
        _import_ours("trainer.watch.tracking.start").start_from_environment(_built_at)
    except Exception as error:
        print(f"note: watch couldn't start, and the script goes on without it: {error!r}", file=sys.stderr)


def _import_ours(name: str) -> ModuleType:
    """Import a module of this package, and leave the name `trainer` to the script if that has another meaning there."""
    try:
        found = importlib.util.find_spec("trainer")
    except ValueError:  # The script's own is in sys.modules without a spec.
        found = None
    if found and found.origin and os.path.dirname(os.path.realpath(found.origin)) == PACKAGE:
        return importlib.import_module(name)

    theirs = _take_trainer_modules()
    try:
        spec = importlib.util.spec_from_file_location("trainer", os.path.join(PACKAGE, "__init__.py"))
        assert spec and spec.loader
        sys.modules["trainer"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
        sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, package.BuiltInFinder)]
        return importlib.import_module(name)
    finally:
        _take_trainer_modules()
        sys.modules.update(theirs)


def _take_trainer_modules() -> dict:
    names = [name for name in sys.modules if name.partition(".")[0] == "trainer"]
    return {name: sys.modules.pop(name) for name in names}


_main()
