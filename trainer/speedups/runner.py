"""Runs each step as fast as is safe. A run goes through these stages, and skips those that it has no use for:

first step -> warm-up -> timing -> inspection -> compile -> capture and replay, or eager
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from time import perf_counter
from typing import Any

import torch
from torch import nn

from trainer.config.typed import spell
from trainer.data.batches import Batch, divide
from trainer.data.order import derive_seed, seed_cpu_generators, seed_validation
from trainer.data.trees import SHAPE_TENSORS, tensors
from trainer.distributed.group import Group
from trainer.messages import notice
from trainer.monitor import Monitor
from trainer.plan.facts import Basis, Setting
from trainer.plan.plan import Plan
from trainer.plan.speed import after_timing, rewrite_names, rewrites_after_timing
from trainer.recipe import Recipe
from trainer.speedups.around_gathers import parts_to_compile
from trainer.speedups.compiler import Compiler
from trainer.speedups.fallbacks import Fallbacks
from trainer.speedups.graph_check import FIRST_CHECKS
from trainer.speedups.replay import Replay
from trainer.step.loss_parts import Losses
from trainer.step.step import Step
from trainer.step.weighting import Weights

MAX_TUNED_SHAPES = 4  # With more, cuDNN's search for each new shape costs more than it gains.


class Stage(Enum):
    FIRST_STEP = auto()  # shows whether the model draws random numbers, which a compile must preserve
    WARM_UP = auto()  # lets cuDNN and the allocator settle
    TIMING = auto()  # measures Python's time and the GPU's
    INSPECTION = auto()  # looks for what a CUDA graph would get wrong
    COMPILE = auto()  # the first steps of the compiled model, before a graph captures it or ranks agree on it
    REPLAY = auto()  # captures the step as a CUDA graph, and replays that
    EAGER = auto()  # plain steps, of the compiled model if there is one


# The other stages last to the end of the run.
STAGE_STEPS = {Stage.FIRST_STEP: 1, Stage.WARM_UP: 2, Stage.TIMING: 3, Stage.INSPECTION: 2, Stage.COMPILE: 2}


class StepRunner:
    """Seeds each step and runs it in the way of the current stage. All ranks leave a stage at the same step."""

    def __init__(
        self, step: Step, recipe: Recipe, plan: Plan, group: Group, monitor: Monitor, blocks: list[nn.Module]
    ) -> None:
        self._blocks = blocks
        self._step = step
        self._config = recipe.config
        self._plan = plan
        self._group = group
        self._monitor = monitor
        self._is_sharded = plan.placement.strategy.value == "fsdp"
        self._generators = [torch.cuda.default_generators[index] for index in plan.placement.devices]
        self._compiler = Compiler()
        self._replay = Replay(step, recipe, self._compiler, monitor)
        self.fallbacks = Fallbacks(
            step, recipe.config, plan, self._compiler, self._replay, monitor, self._settle, blocks
        )

        self._stage = Stage.FIRST_STEP
        self._steps_in_stage = 0
        self._number = 0  # of the current step
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._is_random = False
        self._timings: list[tuple[float, float]] = []  # seconds to issue a step, and to finish it
        self._issue_seconds = 0.0
        self._step_seconds = 0.0
        self._graph = Setting(False, "")

    def run(self, batch: Batch, number: int) -> Losses:
        """Train on `batch`, as the run's step `number`, which counts from 0."""
        self._number = number
        batch = self.fallbacks.adapt(batch)
        weights = self._step.weigh(batch) if self._step.weighting.varies else None
        if self._steps_in_stage == STAGE_STEPS.get(self._stage):
            self._stage = self._next_stage()
            self._steps_in_stage = 0
        self._steps_in_stage += 1

        match self._stage:
            case Stage.REPLAY:
                return self._replayed_step(batch, weights)
            case Stage.FIRST_STEP:
                return self._first_step(batch, weights)
            case Stage.TIMING:
                return self._timed_step(batch, weights)
            case Stage.INSPECTION:
                return self._inspected_step(batch, weights)
            case _:
                return self._eager_step(batch, weights)

    @property
    def parts(self) -> int:
        """Into how many parts this rank divides a training batch."""
        return self._step.parts

    def split(self, batch: Batch) -> Batch:
        """A validation batch, in parts no larger than what training fits on one device."""
        return divide(self.fallbacks.adapt(batch), self.parts)

    @contextmanager
    def outside_training(self, shared_seed: int | None = None) -> Iterator[None]:
        """For validation, whose shapes run too rarely to repay a compile or cuDNN's search.

        With a `shared_seed`, all ranks draw the same random numbers.
        """
        benchmark = torch.backends.cudnn.benchmark
        torch.backends.cudnn.benchmark = benchmark and self._plan.speed.cudnn_benchmark.is_users
        if shared_seed is None:
            seed_validation(self._config.seed, self._group.rank, self._plan.placement.devices)
        else:
            seed_validation(shared_seed, 0, self._plan.placement.devices)
        with self._compiler.off():
            yield
            self._replay.drop_if_stale()
        torch.backends.cudnn.benchmark = benchmark

    def _next_stage(self) -> Stage:
        """Draw the conclusions of the stage that has ended."""
        match self._stage:
            case Stage.FIRST_STEP:
                return self._after_first_step()
            case Stage.WARM_UP:
                return Stage.TIMING
            case Stage.TIMING:
                return self._after_timing()
            case Stage.INSPECTION:
                exchange_seconds = self._replay.agree(self._group)
                return self._choose_speedups(exchange_seconds)
            case _:
                if self._is_sharded:
                    self.fallbacks.agree_on_compile(self._group)
                return self._last_stage()

    def _after_first_step(self) -> Stage:
        speed = self._plan.speed
        if speed.compile.value is True:
            self._compile()
            if self._is_sharded:
                return Stage.COMPILE
        if speed.compile.value != "auto" and speed.cuda_graph.value is False:
            return Stage.EAGER
        stages = (Stage.WARM_UP, Stage.TIMING, Stage.INSPECTION)
        self._monitor.extend_warmup(sum(STAGE_STEPS[stage] for stage in stages))
        return Stage.WARM_UP

    def _after_timing(self) -> Stage:
        fastest = [min(seconds) for seconds in zip(*self._timings, strict=True)]
        self._issue_seconds, self._step_seconds = self._group.largest(fastest)
        _, graph = self._decide(graph_obstacle=None, exchange_seconds=0.0)
        return Stage.INSPECTION if graph.value else self._choose_speedups(exchange_seconds=0.0)

    def _decide(self, graph_obstacle: str | None, exchange_seconds: float) -> tuple[Setting[bool], Setting[bool]]:
        """Whether to compile, and whether to replay."""
        total_steps = self._plan.batching.total_steps
        steps_left = total_steps and total_steps - self._number
        times = (self._issue_seconds, self._step_seconds)
        return after_timing(self._plan.speed, *times, steps_left, graph_obstacle, exchange_seconds)

    def _choose_speedups(self, exchange_seconds: float) -> Stage:
        compile_, self._graph = self._decide(self._replay.obstacle, exchange_seconds)
        if self._graph.value:
            self._replay.take_over_from_ddp()
        else:
            self._replay.leave_to_ddp()
        if self._plan.speed.compile.value == "auto":
            self._settle("compile", compile_)
            if compile_.value:
                self._compile()
                return Stage.COMPILE
        return self._last_stage()

    def _last_stage(self) -> Stage:
        if self._plan.speed.cuda_graph.value is not False:
            self._settle("cuda_graph", self._graph)
        self._monitor.extend_warmup(2 + (FIRST_CHECKS if self._graph.value else 0))
        return Stage.REPLAY if self._graph.value else Stage.EAGER

    def _compile(self) -> None:
        notice("Compiling the model. The first time, a large one takes a minute or two.")
        self._monitor.extend_warmup(3)
        modules = [update.module for update in self._step.updates]
        if self._is_sharded:
            modules = parts_to_compile(modules, self._blocks)
        torch.cuda.empty_cache()  # The eager steps' blocks have other sizes than the compiled ones will need.
        speed = self._plan.speed
        rewrites = rewrites_after_timing(speed, self._issue_seconds, self._step_seconds, self._graph.value)
        if rewrites != speed.rewrites:
            self._settle("rewrites", rewrites)
        names = rewrite_names(rewrites.value)
        try:
            self._compiler.compile(modules, speed.fold_stem.value, self._is_random, self._number, names)
        except RuntimeError as error:
            self._settle("compile", Setting(False, f"it isn't available: {error}"))

    def _eager_step(self, batch: Batch, weights: Weights | None) -> Losses:
        seed_cpu_generators(self._seed_devices())
        self._note_shapes(batch)
        with self.fallbacks.surviving_compile_errors():
            return self._step(batch, weights, self._recover)

    def _first_step(self, batch: Batch, weights: Weights | None) -> Losses:
        seed_cpu_generators(self._seed_devices())
        self._note_shapes(batch)
        host_state = torch.get_rng_state()
        losses = self._step(batch, weights, self._recover)
        drew_on_gpu = any(generator.get_offset() for generator in self._generators)
        self._is_random = drew_on_gpu or not torch.equal(host_state, torch.get_rng_state())
        return losses

    def _timed_step(self, batch: Batch, weights: Weights | None) -> Losses:
        stream = torch.cuda.current_stream()
        stream.synchronize()  # Sync, in warm-up only.
        start = perf_counter()
        losses = self._eager_step(batch, weights)
        issued = perf_counter()
        stream.synchronize()
        self._timings.append((issued - start, perf_counter() - start))
        return losses

    def _inspected_step(self, batch: Batch, weights: Weights | None) -> Losses:
        seed_cpu_generators(self._seed_devices())
        self._note_shapes(batch)
        return self._replay.inspect(batch, weights, self._recover, shapes_vary=len(self._shapes) > 1)

    def _replayed_step(self, batch: Batch, weights: Weights | None) -> Losses:
        self._replay.capture(batch, weights)
        if self._replay.draws:
            self._seed_devices()
        losses = self._replay.run(batch, weights, self._recover, self._number) or self._eager_step(batch, weights)
        if self._replay.obstacle:
            self._settle("cuda_graph", Setting(False, self._replay.obstacle, Basis.UNSAFE))
            self._stage = Stage.EAGER
        return losses

    def _recover(self, error: Exception, batch: Batch) -> Batch | None:
        return self.fallbacks.recover(error, batch, self._number)

    def _seed_devices(self) -> int:
        """Seeded anew at each step, so that a resumed run has no random state to restore."""
        seed = derive_seed(self._config.seed, "step", self._number, self._group.rank)
        for number, generator in enumerate(self._generators):
            generator.manual_seed(seed + number)
        return seed

    def _note_shapes(self, batch: Batch) -> None:
        if len(self._shapes) > MAX_TUNED_SHAPES:
            return
        self._shapes.add(tuple(tensor.shape for tensor in tensors(batch)[:SHAPE_TENSORS]))
        is_automatic = not self._plan.speed.cudnn_benchmark.is_users
        if len(self._shapes) > MAX_TUNED_SHAPES and is_automatic and torch.backends.cudnn.benchmark:
            torch.backends.cudnn.benchmark = False
            self._settle("cudnn_benchmark", Setting(False, "shapes keep changing, and each new one was being tuned"))

    def _settle(self, name: str, setting: Setting[Any]) -> None:
        """Tell the user and the report of a setting that was decided during the run."""
        self._monitor.log_setting(name, setting.as_record())
        notice(f"{name}={spell(setting.value)}: {setting.reason}.")
