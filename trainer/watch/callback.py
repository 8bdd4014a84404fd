"""What the callbacks for Lightning and for the Hugging Face Trainer share."""

import os
from collections.abc import Sequence
from pathlib import Path

from trainer.monitor.measure.script import script_name
from trainer.paths import refuse_url_to_write
from trainer.trackers import names
from trainer.watch.options import VARIABLE, Options
from trainer.watch.tracking.start import tracking


class Watching:
    """Gives a training run what `python -m trainer watch` would. Under that command it does nothing more.

    Args:
        run_dir: The folder that rank 0 writes into. By default, a new one that is named after the script.
        every_steps: The steps between two points of the charts. By default there is a point every 1 to 10 seconds.
        profile: Whether to trace a few steps with torch.profiler after the warm-up, into `run_dir`/profile.
        log_to: Where the charts go: any of "tensorboard", "mlflow" and "wandb".
    """

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        profile: bool = False,
        log_to: str | Sequence[str] = names.DEFAULT,
    ) -> None:
        if run_dir:
            refuse_url_to_write(run_dir, "run_dir")
        folder = str(Path(run_dir).expanduser().absolute()) if run_dir else None
        self._options = Options(script_name(), folder, every_steps, profile, names.checked_names(log_to, "log_to"))

    def _begin(self) -> None:
        if VARIABLE not in os.environ:
            tracking().begin(self._options, {})

    def _end(self, error: BaseException | None = None) -> None:
        if VARIABLE not in os.environ:
            tracking().end(error)
