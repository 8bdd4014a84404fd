"""The public monitor: measures a training loop, the trainer's or a user's own, and writes what it finds."""

import atexit
import gc
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer import torch_compat
from trainer.data.trees import SHAPE_TENSORS, tensors
from trainer.hardware.gpu import Gpu, read_gpu
from trainer.messages import UserError, suggest
from trainer.monitor.measure import hooks
from trainer.monitor.measure.cpu_readings import CpuReader
from trainer.monitor.measure.facts import read_rank_facts, refresh_switches
from trainer.monitor.measure.gpu_readings import GpuReader
from trainer.monitor.measure.inspection import SYNC_STEP, Inspector
from trainer.monitor.measure.lull import Lull
from trainer.monitor.measure.memory_watch import MemoryWatch
from trainer.monitor.measure.records import RankRecord, RunFacts, RunRecord, Window
from trainer.monitor.measure.relay import Relay
from trainer.monitor.measure.reporter import PATIENCE_SECONDS, Reporter
from trainer.monitor.measure.sample_count import count_samples
from trainer.monitor.measure.script import describe_script, devices_of, rank_and_world_size
from trainer.monitor.measure.sensors import Sensor
from trainer.monitor.measure.timeline import StepNotes, Timeline
from trainer.monitor.out_of_memory import note_out_of_memory
from trainer.monitor.publisher import Publisher
from trainer.monitor.reports.folder import new_run_folder
from trainer.monitor.watched_loader import WatchedLoader
from trainer.paths import refuse_url_to_write
from trainer.sampling.workers import sample_workers
from trainer.trackers import names

T = TypeVar("T")
WARMUP_STEPS = 5
NAMED_PHASES = ("validation", "checkpoint", "logging")
MAX_SHAPES = 10_000  # that are remembered
SWITCH_CHECK_STEPS = 64  # between two readings of torch's global switches
NVML_LAG_SECONDS = 0.5  # NVML's readings are means that reach about this far back.
FAILED_PATIENCE_SECONDS = 0.5  # After a failure the other ranks may never answer.
_monitor_numbers = count()  # Each monitor of a process has its own keys in the store.


class Monitor:
    """Accounts for each rank's time, names what slows it, and writes TensorBoard events and reports into `run_dir`.

        monitor = Monitor(model, optimizer)
        for epoch in range(epochs):
            for batch in monitor.watch(loader):
                ...
        monitor.close()

    Under DDP, create it on every rank, from the wrapped model.

    Args:
        model: The model that the loop trains. It shows which GPU is used, and hooks on it tell forward from backward.
        optimizer: Its optimizer, or a list of them. Without one, the whole body of the loop counts as compute.
        run_dir: The folder that rank 0 writes into. By default, a new one that is named after the script.
        total_steps: How many steps the run will take, if that is known. A short run then gets a shorter warm-up.
        every_steps: The steps between two points of the charts. By default there is a point every 1 to 10 seconds.
        profile: Whether to trace a few steps with torch.profiler after the warm-up, into `run_dir`/profile.
        log_to: Where the charts go: any of "tensorboard", "mlflow" and "wandb".
        devices: The indices of the GPUs that this rank trains on. By default, those of `model`.
        about: The trainer's description of its run, which also replaces `total_steps`. Leave it out in your own loop:
            with it, the loop has to mark its phases itself.
        cores: How many CPU cores all the ranks of this node may use together. By default, the system is asked.
        metrics: The latest validation results of a run that is resumed, which stand until `log_metrics` gives new ones.
        counters: Returns the loader's running totals, such as "load_seconds", which the rules about data look at.
            It is called from the monitor's own thread.
        bad_files: {path: problem} for the files that couldn't be read. The caller may go on adding to it.
    """

    def __init__(
        self,
        model: nn.Module | None = None,
        optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
        *,
        run_dir: str | os.PathLike[str] | None = None,
        total_steps: int | None = None,
        every_steps: int | None = None,
        profile: bool = False,
        log_to: str | Sequence[str] = names.DEFAULT,
        devices: Sequence[int] | None = None,
        about: RunFacts | None = None,
        cores: int | None = None,
        metrics: Mapping[str, float] | None = None,
        counters: Callable[[], dict[str, float]] = dict,
        bad_files: dict[str, str] | None = None,
    ) -> None:
        is_users_loop = about is None
        if run_dir and is_users_loop:
            refuse_url_to_write(run_dir, "run_dir")
        log_to = names.checked_names(log_to, "log_to")
        self.rank, world_size = rank_and_world_size()
        if about and about.rehearsed_ranks:
            world_size = 1  # The others exist only for torch.
        if devices is None:
            devices = devices_of(model)
        self.device = torch.device("cuda", devices[0]) if devices else torch.device("cpu")
        if about is None:
            about = describe_script(model, world_size, devices, total_steps)
        gpus = [read_gpu(index) for index in devices]

        self.step = about.first_step
        self.facts = read_rank_facts(gpus, model, cores)
        self.run = RunRecord(about, [RankRecord(rank) for rank in range(world_size)], step=self.step)
        self.run.metrics = dict(metrics or {})
        if bad_files is not None:
            self.facts.bad_files = bad_files  # The feed goes on adding to it.
        self.timeline = Timeline(self.device)
        self.shapes: set[tuple[torch.Size, ...]] = set()  # of the batches so far
        self._warmup_end = _first_measured_step(about)
        self._logged: dict[str, Any] = {}  # in the current step
        self._items = 0.0  # likewise
        self._probes = ExitStack()  # those of the latest step that had any
        self._closed = False

        self._publisher = self._open_outputs(run_dir, log_to)
        self._memory = MemoryWatch(devices, self.facts, self.timeline.lull)
        sensors = [*_start_sensors(gpus, self.facts.cores, self.timeline.lull), self._memory]
        store = self._connect_to_store() if world_size > 1 else None
        trace_file = self._trace_file(store) if profile else None
        self.inspector = Inspector(self.facts, about, self.timeline, model, trace_file)
        relay = Relay(store, world_size) if store else None
        self.reporter = Reporter(
            self.rank,
            self.run,
            self.facts,
            self.timeline,
            sensors,
            relay,
            self.device,
            every_steps,
            self._publish,
            counters,
        )

        optimizers = [optimizer] if isinstance(optimizer, torch.optim.Optimizer) else list(optimizer or ())
        self._install_hooks(model, optimizers, is_users_loop)
        self._pid = os.getpid()
        atexit.register(self._close_at_exit)

    def watch(self, loader: Iterable[T], size: Callable[[T], int] | None = None) -> WatchedLoader[T]:
        """The loader, with each of its batches timed as one step. Each loop over the result is an epoch.

        `size` counts a batch's samples. Without it, they are counted from the batch's tensors.
        """
        return WatchedLoader(loader, partial(self._watch_epoch, loader, size))

    def _watch_epoch(self, loader: Iterable[T], size: Callable[[T], int] | None) -> Generator[T, None, None]:
        timeline = self.timeline
        self.facts.workers = getattr(loader, "num_workers", 0)
        if self.step == self.run.facts.first_step:
            timeline.forget_marks()  # The set-up is no part of the first step.
        starts_epoch = True
        timeline.mark("data")
        asked_at = time.perf_counter()
        cpu_when_asked = time.thread_time()
        with sample_workers(loader):
            batches = iter(loader)
        for batch in batches:
            data_clocks = (time.perf_counter() - asked_at, time.thread_time() - cpu_when_asked)
            timeline.mark(self._first_phase)
            shapes = tuple([tensor.shape for tensor in tensors(batch)[:SHAPE_TENSORS]])
            samples = size(batch) if size else count_samples(batch, shapes, getattr(loader, "batch_size", None))
            steps_done = self.step - self.run.facts.first_step
            probes = None
            if steps_done <= SYNC_STEP:
                probes = self.inspector.probe(steps_done, partial(int, samples), self.is_warming_up)
                self._probes = probes

            left_loop = True  # by `break` or an exception, unless the yield returns
            try:
                yield batch
                left_loop = False
            finally:
                if probes:
                    probes.close()
                # A `break` before the model has run leaves a batch that was never a step.
                never_ran = left_loop and self._hooks_see_steps and timeline.phase == self._first_phase
                if not never_ran:
                    self.end_step(samples, starts_epoch, shapes, data_clocks, "rest" if left_loop else "data")
            starts_epoch = False
            asked_at = time.perf_counter()
            cpu_when_asked = time.thread_time()
        timeline.end_epoch()

    def log(self, **values: torch.Tensor | float) -> None:
        """Chart this step's values, such as `loss=loss`. A tensor is read later, without waiting for the GPU."""
        for name, value in values.items():
            if isinstance(value, torch.Tensor) and value.requires_grad:
                value = value.detach()
            self._logged[name] = value

    def count_items(self, items: float) -> None:
        """Say how many items, such as tokens, this rank's step has. The reports then give their rate too."""
        self._items += items

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Print and chart a validation's results. The latest ones are also those of the report.

        `step` is for a validation inside the loop's body, where `self.step` doesn't count the current step yet.
        """
        self.run.metrics = {name: float(value) for name, value in metrics.items()}
        if self._publisher:
            self.reporter.submit(partial(self._publisher.metrics, step or self.step, self.run.metrics))

    def log_score(self, step: int, name: str, score: float, best: float | None, best_step: int | None) -> None:
        """Print and chart the number that picks best.pt. `name` says what it is, such as "accuracy"."""
        if best is not None:
            self.run.best = {"name": name, "score": best, "step": best_step}
        if self._publisher:
            self.reporter.submit(partial(self._publisher.score, step, score, self.run.best))

    def log_setting(self, name: str, setting: dict[str, Any]) -> None:
        """Record a setting that was decided during the run."""
        self.run.facts.settings[name] = setting

    def log_pictures(self, pictures: Mapping[str, torch.Tensor]) -> None:
        """Show {name: [N, C, H, W] in 0..1} as grids in TensorBoard."""
        if self._publisher and pictures:
            drawn = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            self.reporter.submit(partial(self._publisher.pictures, self.step, dict(pictures), drawn))

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Charge a block to "validation", "checkpoint" or "logging"."""
        if name not in NAMED_PHASES:
            raise UserError(f"Monitor.phase doesn't know '{name}'. {suggest(name, NAMED_PHASES)}")
        if name == "validation" and self.run.facts.config:
            self._probes.close()  # Its FLOPs and syncs aren't the step's, which the trainer has ended by now.
        before = self.timeline.phase
        self.timeline.mark(name)
        try:
            yield
        finally:
            self.timeline.mark(before if before in NAMED_PHASES else "rest")

    def time_exchange(self, ddp: DistributedDataParallel) -> None:
        """Time the gradient exchange of a DDP wrapper that isn't part of `model`."""
        self._hook_removers.append(hooks.ExchangeTimer(ddp, self.timeline).remove)

    def extend_warmup(self, steps: int = 2) -> None:
        """Leave this step and the next `steps` out of the figures, after a one-time cost such as a compile."""
        self._warmup_end = max(self._warmup_end, self.step + 1 + steps)

    @property
    def is_warming_up(self) -> bool:
        """Whether the next step is still left out of the figures."""
        return self.step < self._warmup_end

    def restart_step(self) -> None:
        """Say that the current step is being tried again from its start, so that its work isn't counted twice."""
        self.extend_warmup(0)
        self.inspector.restart_step()

    def close(self, status: str = "finished") -> None:
        """Remove the hooks, collect the last steps from every rank, and write the findings and the reports.

        `status` is "finished", "stopped" or "failed". A second call does nothing.
        """
        if self._closed:
            return
        self._closed = True
        atexit.unregister(self._close_at_exit)
        note_out_of_memory(sys.exception(), is_trainer=bool(self.run.facts.config))  # as when called from `finally`
        for remove in self._hook_removers:
            remove()
        self.inspector.finish_trace()

        if status == "failed":
            patience = FAILED_PATIENCE_SECONDS
            tail = []  # Reading it waits for the GPU, which may be stuck.
        else:
            patience = PATIENCE_SECONDS
            tail = self.timeline.tail()
        self.reporter.drain(self.step, patience)
        self.reporter.close(tail, patience)
        self.run.status = status
        if self._publisher:
            self._publisher.close(self.timeline.beat)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        note_out_of_memory(error, is_trainer=bool(self.run.facts.config))
        if kind is None:
            self.close("finished")
        elif kind is KeyboardInterrupt:
            self.close("stopped")
        else:
            self.close("failed")

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:  # A forked worker inherits the registration.
            uncaught_exception = hasattr(sys, "last_value")
            note = note_out_of_memory(getattr(sys, "last_value", None))
            if note:  # The traceback has been printed already.
                print(note, file=sys.stderr)
            self.close("failed" if uncaught_exception else "finished")

    def _open_outputs(self, run_dir: str | os.PathLike[str] | None, log_to: Sequence[str]) -> Publisher | None:
        """Only rank 0 prints and writes."""
        if self.rank != 0:
            return None
        folder = Path(run_dir) if run_dir else new_run_folder(self.run.facts.name)
        return Publisher(folder, self.run, lambda memory: self._memory.search_for_growth(memory), log_to)

    def _connect_to_store(self) -> dist.Store:
        """A connection of its own to torchrun's store, which never queues behind a call from the training thread."""
        self._default_store = torch_compat.default_store()
        prefix = f"monitor{next(_monitor_numbers)}{self.run.facts.framework or ''}"
        return dist.PrefixStore(prefix, self._default_store.clone())

    def _trace_file(self, store: dist.Store | None) -> Path:
        """Where this rank's trace goes. Only rank 0 knows the run's folder, so it tells the others."""
        if self._publisher:
            folder = self._publisher.folder
            if store:
                store.set("folder", str(folder))
        else:
            assert store
            folder = Path(store.get("folder").decode())
        return folder / "profile" / f"rank{self.rank}.json"

    def _install_hooks(
        self, model: nn.Module | None, optimizers: list[torch.optim.Optimizer], is_users_loop: bool
    ) -> None:
        """Have hooks mark the phases that the loop doesn't. The trainer marks forward, backward and optimizer."""
        gc.collect()  # Imports leave a full collection due. Set off by our records, it would look like the loop's.
        self._hook_removers = [hooks.time_pauses(self.timeline), hooks.time_recomputation(self.timeline)]
        self._phase_hooks = None
        if is_users_loop:
            self._phase_hooks = hooks.PhaseHooks(model, optimizers, self.timeline)
            self._hook_removers.append(self._phase_hooks.remove)
        if model:
            for module in model.modules():
                if isinstance(module, DistributedDataParallel):
                    self.time_exchange(module)

        self._first_phase = "unsplit" if is_users_loop and not optimizers else "forward"  # of each step
        self._hooks_see_steps = is_users_loop and model is not None and bool(optimizers)
        self._may_lighten_hooks = self._hooks_see_steps and self.timeline.on_gpu
        self._hooks_are_light = False

    def end_step(
        self,
        samples: int,
        starts_epoch: bool,
        shapes: tuple[torch.Size, ...],
        data_clocks: tuple[float, float],
        next_phase: str,
    ) -> None:
        """Hand the step to the timeline, from which the reporter's thread reads it. This runs at every step."""
        new_shape = shapes not in self.shapes
        if new_shape and len(self.shapes) < MAX_SHAPES:
            self.shapes.add(shapes)
        if self.inspector.wants_trace and (self.inspector.tracing or self.step + 1 >= self._warmup_end):
            self.inspector.trace_step()
            self.extend_warmup(1)
        if self._may_lighten_hooks and self.timeline.light != self._hooks_are_light:
            self._lighten_hooks(self.timeline.light)
        warmup = self.is_warming_up
        if self.step <= self._warmup_end or new_shape or self.step % SWITCH_CHECK_STEPS == 0:
            refresh_switches(self.facts)

        self._memory.after_step()
        self.step += 1
        notes = StepNotes(self.step, samples, warmup, starts_epoch, new_shape, data_clocks, self._logged, self._items)
        self.timeline.end_step(notes, next_phase)
        self._logged = {}
        self._items = 0.0

    def _lighten_hooks(self, light: bool) -> None:
        """On a step of a millisecond, the hooks that split compute would cost more than the split is worth."""
        assert self._phase_hooks
        self._hooks_are_light = light
        self._first_phase = "unsplit" if light else "forward"
        self._phase_hooks.split(not light)

    def _publish(self, windows: list[Window], values: dict[str, float]) -> None:
        """Called in the reporter's thread, with every rank's window of the same steps."""
        if self._publisher:
            self.inspector.consider_sampling(self.run.ranks[0])
            self._publisher.windows(windows, values, self.reporter.wait_for_lull)


def _first_measured_step(about: RunFacts) -> int:
    """The warm-up takes at most a third of a short run. Of one or two steps, the last is measured."""
    steps_left = (about.total_steps or sys.maxsize) - about.first_step
    longest_warmup = steps_left // 3 or steps_left - 1
    return about.first_step + min(WARMUP_STEPS, longest_warmup)


def _start_sensors(gpus: list[Gpu], node_cores: int, lull: Lull) -> list[Sensor]:
    """Call this in the training thread, whose waits for a core are among the readings."""
    training_thread = threading.get_native_id()
    sensors = [Sensor(partial(CpuReader, training_thread, all_threads=not gpus, node_cores=node_cores), lull=lull)]
    if gpus:
        uuids = [gpu.uuid for gpu in gpus]
        sensors.append(Sensor(partial(GpuReader, uuids), lag=NVML_LAG_SECONDS, lull=lull))
    return sensors
