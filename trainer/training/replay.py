"""Checks that a step is safe to replay as a CUDA graph, captures it, and captures it again when it goes stale."""

import gc

import torch
from torch import nn

from trainer.data.batches import Batch
from trainer.measure.probes import find_syncs
from trainer.monitor import Monitor
from trainer.recipe import Recipe
from trainer.training.compiling import Compiler
from trainer.training.exchange import OneExchange, exchange_obstacle
from trainer.training.graph import StepGraph, graph_obstacle
from trainer.training.group import Group
from trainer.training.purity import PythonState
from trainer.training.step import Losses, Step
from trainer.training.strategies import Distributed


class Replay:
    def __init__(self, step: Step, recipe: Recipe, model: nn.Module, compiler: Compiler, monitor: Monitor) -> None:
        self.obstacle: str | None = None
        self.draws = True  # random numbers, so that each replay needs its seed
        self._step, self._compiler, self._monitor = step, compiler, monitor
        self._python = PythonState({"recipe": recipe, "model": model, "loss": [s.update.loss for s in step.stages]})
        self._exchanges: list[OneExchange] = []
        self._graph: StepGraph | None = None

    def inspect(self, batch: Batch) -> Losses:
        """An eager step under watch. It takes two of them to know."""
        with self._compiler.off(), find_syncs() as syncs, self._python.watching():
            losses = self._step(batch)
        self.draws = self._generator.get_offset() > 0
        self.obstacle = (
            self.obstacle
            or (syncs and f"the step waits for the GPU at {syncs[0]}")
            or ("the batches' shapes change" if len(self._monitor.shapes) > 1 else None)
            or graph_obstacle(self._step, batch)
            or self._python.obstacle
        )
        return losses

    def agree(self, group: Group) -> float:
        """Makes any rank's obstacle every rank's. Returns the seconds of exchange that a graph couldn't hide."""
        wrapped = [stage.strategy for stage in self._step.stages if isinstance(stage.strategy, Distributed)]
        own = [self.obstacle, *map(exchange_obstacle, wrapped), self._python.talks if wrapped else None]
        self.obstacle = next(filter(None, group.gather(next(filter(None, own), None))), None)
        self._exchanges = [] if self.obstacle else list(map(OneExchange, wrapped))
        return group.largest([sum(exchange.seconds() for exchange in self._exchanges)])[0]

    def adopt(self, wanted: bool) -> None:
        """On all ranks at the same step."""
        exchanges, self._exchanges = self._exchanges, []
        if wanted and exchanges:
            for stage, exchange in zip(self._step.stages, exchanges, strict=True):
                stage.strategy = exchange
            gc.collect()  # DDP ties each gradient to the stream of the eager steps for as long as it lives.

    def capture(self, batch: Batch) -> None:
        """Unless there is a graph already. A failure sets `obstacle`."""
        if self._graph:
            return
        timeline, stream = self._monitor.timeline, torch.cuda.current_stream()
        remedy, self._step.remedy, timeline.paused = self._step.remedy, lambda error, batch: None, True
        try:
            self._graph = StepGraph(self._step, batch, timeline.mark)
            with self._compiler.off():
                self._python.changes()
            gc.freeze()  # At thousands of steps a second, full collections would keep walking all of torch.
        except RuntimeError as error:
            self.obstacle = f"capture failed: {str(error).splitlines()[0]}"
            torch.cuda.set_stream(stream)  # A failed capture leaves its stream current, and the generator capturing.
            self._generator.graphsafe_set_state(self._generator.clone_state())
        finally:
            timeline.paused, self._step.remedy = False, remedy
        if self.obstacle:
            gc.collect()  # The failed step's autograd nodes are tied to the capture's stream.

    def run(self, batch: Batch) -> Losses | None:
        """None if this batch has to run eagerly."""
        self._monitor.timeline.rename("graph")
        losses = self._graph.replay(batch) if self._graph else None
        if losses is None:
            self._monitor.timeline.rename("forward")
        return losses

    def drop_if_stale(self) -> None:
        """After validation, in which the recipe may have changed something that the capture had frozen."""
        if self._graph and self._python.changes():
            self._graph, self.draws = None, True

    @property
    def _generator(self) -> torch.Generator:
        return torch.cuda.default_generators[self._monitor.device.index]
