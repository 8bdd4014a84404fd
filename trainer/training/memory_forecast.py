"""Says before the first step how much GPU memory a rank will need under FSDP.

A forked child works it out, so that nothing which the recipe does to fake tensors can reach the run.
"""

import gc
import multiprocessing
import os
import pickle
import sys
from contextlib import ExitStack
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from trainer import torch_compat
from trainer.data.batches import Batch, divide
from trainer.data.isolation import reopen_files
from trainer.data.trees import map_tensors, tensors
from trainer.distributed.peak_memory import Peak, SimulatedRank, shard_bytes
from trainer.distributed.sharding import sharded_blocks
from trainer.hardware.process import die_with_parent
from trainer.messages import notice
from trainer.monitor import Monitor
from trainer.monitor.units import size_text
from trainer.recipe import Recipe
from trainer.recipe_hooks import overrides
from trainer.speedups.recomputation import recompute
from trainer.step.blocks import find_blocks
from trainer.step.loss_parts import TOTAL
from trainer.step.objective import Objective
from trainer.training.job import Job
from trainer.training.model_memory import gpu_bytes, state_of

PATIENCE_SECONDS = 20.0


def wants_forecast(job: Job) -> bool:
    """Rank 0 has the largest part of the weights and of the batch. A rehearsal on a CPU may stand for GPUs."""
    is_for_gpus = job.device.type == "cuda" or bool(job.recipe.config.trial.rehearse)
    return job.plan.placement.strategy.value == "fsdp" and job.group.rank == 0 and is_for_gpus


class MemoryForecast:
    """Make it while the model is still whole, and before any thread starts. The child then waits for a batch."""

    def __init__(self, job: Job, stack: ExitStack) -> None:
        self._job = job
        context = multiprocessing.get_context("fork")
        self._pipe, childs_end = context.Pipe()
        self._child = context.Process(target=_answer, args=(job, childs_end), daemon=True)
        stack.callback(self._close)
        try:
            self._child.start()
        except OSError as error:
            childs_end.send(repr(error))
        childs_end.close()

    def report(self, batch: Batch, shard_ranks: int, monitor: Monitor) -> None:
        """Print the prediction for steps on batches like this one, and put it into the run's records."""
        try:
            peak = self._ask(batch, shard_ranks)
        except Exception as error:
            peak = repr(error)
        self._close()
        if isinstance(peak, str):
            notice(f"The peak of GPU memory can't be predicted for this recipe: {peak[:200]}")
            return
        monitor.run.facts.predicted_peak_gb = sum(peak) / 1e9
        state, exchange, activations = map(size_text, peak)
        notice(
            f"A rank's GPU memory is predicted to peak at {size_text(sum(peak))}: {state} of sharded state, "
            f"{exchange} of gathered weights and buffers, and {activations} of activations."
        )
        capacity = gpu_bytes(self._job.device)
        if capacity and sum(peak) > capacity:
            notice(
                f"WARNING: memory will probably run out, since the GPU has {size_text(capacity)}. "
                "Set speed.activation_checkpointing=true, raise train.accumulate, or use more GPUs."
            )

    def _ask(self, batch: Batch, shard_ranks: int) -> Peak | str:
        if not self._pipe.poll():  # Otherwise the child didn't start.
            parts = divide(batch, self._job.plan.batching.accumulate.value)
            shapes = map_tensors(lambda value: torch.empty_like(value, device="meta"), parts[0].data)
            self._pipe.send_bytes(pickle.dumps((shapes, shard_ranks, len(parts) > 1)))
        if not self._pipe.poll(PATIENCE_SECONDS):
            return f"that takes over {PATIENCE_SECONDS:.0f} s."
        return self._pipe.recv()

    def _close(self) -> None:
        if self._child.pid:
            self._child.kill()
            self._child.join()
        self._pipe.close()


def _answer(job: Job, pipe: Connection) -> None:
    """The child's whole life. It must leave the parent's GPU alone."""
    try:
        die_with_parent()
        gc.freeze()
        question = pipe.recv_bytes()
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
        reopen_files()
        for query in ("is_available", "is_current_stream_capturing"):
            patch(f"torch.cuda.{query}", return_value=False).start()
        with open(os.devnull, "w") as sys.stdout:
            sys.stderr = sys.stdout
            os.dup2(sys.stdout.fileno(), 2)  # torch logs each operator that fails.
            pipe.send(predict_peak(job.recipe, job.model, job.plan.speed.precision.value, *pickle.loads(question)))
    except Exception as error:
        pipe.send(f"{type(error).__name__}: {error}".partition("\n")[0])
    finally:
        os._exit(0)


def predict_peak(recipe: Recipe, model: nn.Module, precision: str, data: Any, ranks: int, accumulates: bool) -> Peak:
    """For micro-batches with the shapes of `data`, and weights sharded over `ranks`. It ruins the model."""
    if overrides(recipe, "updates"):
        raise NotImplementedError("it has updates() of its own.")
    speed = recipe.config.speed
    if speed.activation_checkpointing is True:
        recompute(model, find_blocks(model, speed.blocks))
    whole = state_of(recipe, model)
    fake = torch_compat.fake_tensor_mode()
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, fake.from_tensor(weight))

    with fake:
        weights = list(model.parameters())
        share = shard_bytes(weights, ranks) / sum(weight.nbytes for weight in weights)
        optimizer = _own_optimizer_bytes(recipe, model) if overrides(recipe, "optimizer") else whole.optimizer
        batch = map_tensors(lambda value: torch.empty_like(value, device="cpu"), data)
        unsharded = sum(value.nbytes for value in [*model.buffers(), *tensors(batch)])
        state = round(share * (whole.weights + optimizer)) + unsharded
        rank = SimulatedRank(model, sharded_blocks(model, speed.blocks), ranks, state, accumulates)
        objective = Objective(model, recipe.loss, torch.device("cpu"), precision)
        return rank.peak_of(lambda: objective(lambda: batch)[TOTAL])


def _own_optimizer_bytes(recipe: Recipe, model: nn.Module) -> int:
    """An optimizer makes its state in its first step."""
    optimizer = recipe.optimizer(model)
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight) if weight.requires_grad else None
    optimizer.step()
    model.zero_grad()
    return sum(value.nbytes for value in tensors(list(optimizer.state.values())))
