"""Tries one validation batch before training, so that a mistake there shows at once and not after an epoch."""

import copy
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from trainer.data.batches import Batch, map_leaves, samples_in
from trainer.messages import UserError, notice
from trainer.recipe import Recipe
from trainer.training.group import Group
from trainer.training.lookahead import Lookahead
from trainer.training.speedups import Speedups
from trainer.training.undo import Undo
from trainer.training.validation import Validation, evaluating

SWITCH = "TRAINER_EARLY_VALIDATION"
RETRY_STEPS = 3  # By then DDP has shown its own errors, and the monitor has probed the step.
PATIENCE_SECONDS = 30.0  # for the other ranks, which may be waiting for this one in a collective of the recipe's
# An untrained model can cause these in correct code, for example by detecting nothing.
_VALUE_ERRORS = (ArithmeticError, np.linalg.LinAlgError, torch.linalg.LinAlgError)


class EarlyValidation:
    """Leaves no trace: the batch goes back to the feed, and what the call changed in the recipe or model is undone."""

    def __init__(
        self,
        recipe: Recipe,
        model: nn.Module,
        feed: Lookahead,
        build: Callable[[Batch], Validation],
        speedups: Speedups,
        group: Group,
    ) -> None:
        """`build` makes a validation of one batch, on this rank alone."""
        self.is_pending = os.environ.get(SWITCH) != "0"
        self._recipe = recipe
        self._model = model
        self._feed = feed
        self._build = build
        self._speedups = speedups
        self._group = group

    def before_training(self) -> None:
        """The metrics may rely on something that training sets, so an error of theirs gets a second try."""
        self.is_pending = not self._group.largest([not self.is_pending])[0]
        if not self.is_pending:
            return
        error = self._try()
        if isinstance(error, UserError):
            raise error
        self._wait_for_the_others(error)
        self.is_pending = bool(self._group.largest([error is not None])[0])

    def try_again(self) -> None:
        self.is_pending = False
        error = self._try()
        if isinstance(error, _VALUE_ERRORS):
            notice(f"WARNING: validating the untrained model raised {error!r}. Training goes on.", every_rank=True)
        elif error:
            raise _explained(error)

    def _try(self) -> Exception | None:
        with self._speedups.outside_training(), _apart_in_cudnn():
            batch = self._feed.peek() or []
            undo = Undo(self._recipe, self._model)
            # A loss that gathers from all ranks needs equal batches.
            facts = self._group.gather((samples_in(batch), undo.is_possible))
            if len(set(facts)) > 1 or not batch or not undo.is_possible:
                return None
            try:
                own_copy = map_leaves(_copied, batch)  # The metrics may edit their batch in place.
            except Exception:
                return None
            try:
                return self._validate(own_copy)
            finally:
                undo()

    def _validate(self, batch: Batch) -> Exception | None:
        validation = self._build(batch)
        with evaluating([self._model]):  # It puts the modes back, which the validation's own doesn't after an error.
            try:
                validation({"": self._model}, lambda: False, self._speedups.split, self._speedups.mend_layout)
            except Exception as error:
                return error
        return None

    def _wait_for_the_others(self, error: Exception | None) -> None:
        store = self._group.store
        if store is None or self._group.size == 1:
            return
        store.add("early_validation", 1)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while error and store.add("early_validation", 0) < self._group.size:
            if time.monotonic() > deadline:
                raise _explained(error)
            time.sleep(0.02)


def _copied(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.detach().clone().requires_grad_(value.requires_grad)
    return copy.deepcopy(value)


def _explained(error: Exception) -> Exception:
    error.add_note(
        "This was one validation batch, tried at the start. "
        f"If validation only works on a trained model, set the variable {SWITCH}=0."
    )
    return error


@contextmanager
def _apart_in_cudnn() -> Iterator[None]:
    """cuDNN caches its choice of kernel by shape and this flag. Training must not inherit a choice made untimed."""
    deterministic = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = deterministic
