"""Tries one validation batch before training, so that a mistake there shows at once and not after an epoch."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch

from trainer.data.batches import Batch, Part, samples_in
from trainer.data.trees import map_leaves
from trainer.distributed.group import Group
from trainer.distributed.sharding import Whole
from trainer.messages import UserError, notice
from trainer.recipe_hooks import overrides
from trainer.speedups.runner import StepRunner
from trainer.step.loss_parts import TOTAL
from trainer.step.objective import autocast
from trainer.step.split_check import point_out_split
from trainer.step.weighting import weight_of
from trainer.training.job import Job
from trainer.training.lookahead import Lookahead
from trainer.training.undo import Undo
from trainer.training.validation import Validation, evaluating
from trainer.training.validation_loss import ValidationLoss

RETRY_STEPS = 3  # By then DDP has shown its own errors, and the monitor has probed the step.
PATIENCE_SECONDS = 30.0  # for the other ranks, which may be waiting for this one in a collective of the recipe's
# An untrained model can cause these in correct code, for example by detecting nothing.
_VALUE_ERRORS = (ArithmeticError, np.linalg.LinAlgError, torch.linalg.LinAlgError)


class EarlyValidation:
    """Leaves no trace: the batch goes back to the feed, and what the call changed in the recipe or model is undone."""

    def __init__(self, job: Job, feed: Lookahead, weights: Whole, runner: StepRunner, first_step: int) -> None:
        self._is_pending = job.recipe.config.train.early_validation
        self._recipe = job.recipe
        self._model = job.model
        self._group = job.group
        self._device = job.device
        self._precision = job.plan.speed.precision.value
        self._feed = feed
        self._weights = weights
        self._runner = runner
        self._loss = ValidationLoss(job.recipe)  # in the mode that the latest try found
        self._retry_at = first_step + RETRY_STEPS

    def before_training(self) -> None:
        """The metrics may rely on something that training sets, so an error of theirs gets a second try."""
        if not self._is_pending:
            return
        error = self._try(self._validate)
        if isinstance(error, UserError):
            raise error
        self._wait_for_the_others(error)
        self._is_pending = self._group.any(error is not None)
        is_split = self._group.size > 1 or self._runner.parts > 1
        if is_split and not self._is_pending and overrides(self._recipe, "loss"):
            self._try(self._compare_halves)

    def wants_retry(self, step: int) -> bool:
        return self._is_pending and step >= self._retry_at

    def cancel(self) -> None:
        """A whole validation is about to run, which makes a second try needless."""
        self._is_pending = False

    def try_again(self) -> None:
        """The second try, after a few steps. Its error ends the run, unless an untrained model explains it."""
        self._is_pending = False
        error = self._try(self._validate)
        if isinstance(error, _VALUE_ERRORS):
            notice(f"WARNING: validating the untrained model raised {error!r}. Training goes on.", every_rank=True)
        elif error:
            raise _explained(error)

    def _try(self, attempt: Callable[[Batch], Exception | None]) -> Exception | None:
        """Run `attempt` on a copy of the first validation batch, and undo its effects. On all ranks, or on none."""
        with _apart_in_cudnn(), self._runner.outside_training():
            batch = self._feed.peek() or []
            undo = Undo(self._recipe, self._model)
            # A loss that gathers from all ranks needs equal batches.
            ranks = self._group.gather((samples_in(batch), undo.is_possible))
            if len(set(ranks)) > 1 or not batch or not undo.is_possible:
                return None
            try:
                return self._weights.evaluate(partial(_on_a_copy, attempt, batch))
            finally:
                undo()

    def _validate(self, batch: Batch) -> Exception | None:
        """`summarize` isn't called: one batch may lack a class, which AUROC refuses."""
        validation = Validation(self._recipe, [batch], Group(), self._device, self._precision)  # on this rank alone
        self._loss = validation.loss
        recover = self._runner.fallbacks.change_batches
        try:
            validation.measure({"": self._model}, lambda: False, self._runner.split, recover)
        except Exception as error:
            return error
        return None

    def _compare_halves(self, batch: Batch) -> None:
        """Point out a loss that depends on how the batch is split."""
        collectives = self._group.collective_count()

        def loss_of(part: Part) -> float:
            if self._group.collective_count() != collectives:
                return math.nan  # The loss gathers from all ranks, which might not make the same calls from here on.
            return float(self._loss(self._model, map_leaves(_copied, part.data))[TOTAL])

        # A batch that can't be cut, or a loss that needs training mode, just gives no answer.
        with evaluating([self._model]), autocast(self._device, self._precision), suppress(Exception):
            part = self._runner.split(batch)[0]  # no larger than training fits
            point_out_split(loss_of, partial(weight_of, self._recipe), part, self._precision)

    def _wait_for_the_others(self, error: Exception | None) -> None:
        """After an error, make sure that the others are through, and don't hang in a collective that this rank left."""
        store = self._group.store
        if store is None or self._group.size == 1:
            return
        store.add("early_validation", 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while error and store.add("early_validation", 0) < self._group.size:
            if time.monotonic() > deadline:
                raise _explained(error)
            time.sleep(0.02)


def _on_a_copy(attempt: Callable[[Batch], Exception | None], batch: Batch) -> Exception | None:
    """The metrics may edit their batch in place."""
    try:
        own_copy = map_leaves(_copied, batch)
    except Exception:
        return None
    return attempt(own_copy)


def _copied(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(value)


def _explained(error: Exception) -> Exception:
    error.add_note(
        "This was one validation batch, tried at the start. "
        "If validation only works on a trained model, set train.early_validation=false."
    )
    return error


@contextmanager
def _apart_in_cudnn() -> Iterator[None]:
    """cuDNN caches its choice of kernel by shape and this flag. Training must not inherit a choice made untimed.

    A run that times none would choose the same, and is spared choosing twice.
    """
    deterministic = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = deterministic or torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = deterministic
