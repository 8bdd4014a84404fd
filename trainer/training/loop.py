"""The training loop: for each batch a step, its log, and now and then a checkpoint."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch.distributed as dist

from trainer.checkpoint.saver import Saver
from trainer.checkpoint.state import TrainingState
from trainer.data.batches import Batch, samples_in
from trainer.distributed.consensus import Consensus, Requests
from trainer.distributed.signals import StopRequest
from trainer.monitor import Monitor
from trainer.speedups.runner import StepRunner
from trainer.step.divergence import Divergence
from trainer.step.loss_parts import Losses
from trainer.step.schedule import Schedule
from trainer.step.skipped_steps import SkippedSteps
from trainer.training.before_step import BeforeStep
from trainer.training.early_validation import EarlyValidation
from trainer.training.job import Job
from trainer.training.pictures import Pictures
from trainer.training.validator import Validator


@dataclass
class Loop:
    """Every rank runs it. The monitor only observes: the step's number, the seeds and divergence are training's own."""

    job: Job
    state: TrainingState
    cache_filling: Iterable[None]
    feed: Iterable[Batch]
    forecast_memory: Callable[[Batch], None] | None  # until it has been given the first batch
    before_step: BeforeStep | None
    schedule: Schedule
    runner: StepRunner
    divergence: Divergence
    skipped: list[SkippedSteps]  # rank 0's, one for each update under fp16
    early_validation: EarlyValidation | None
    validator: Validator | None
    pictures: Pictures
    saver: Saver
    consensus: Consensus
    stop: StopRequest
    monitor: Monitor

    def run(self) -> int:
        """Train to the end or to a signal. Returns the signal's number, or 0."""
        if self._fill_cache():
            self._train()
        for update in self.skipped:
            update.tell()
        self.saver.finish()
        if self.state.progress.finished:
            return 0
        return int(self.job.group.largest([self.stop.signal])[0])

    def _train(self) -> None:
        progress = self.state.progress
        epochs = self.job.plan.limits.epochs or math.inf
        if self.early_validation:
            self.early_validation.before_training()
        while self._train_epoch():
            is_last = self._is_over() or progress.epoch + 1 >= epochs
            if self.validator and self.validator.is_due_after_epoch(is_last) and not self._validate():
                return
            is_last |= progress.stopped_early
            with self.saver.saving_on_error():
                self.pictures.draw_if_due(is_last)
            if is_last:
                progress.finished = True
                return
            progress.epoch += 1
            progress.position = 0

    def _train_epoch(self) -> bool:
        """Returns False if the run has to stop."""
        progress = self.state.progress
        if not self._validate_by_steps():  # The run may have been saved just before that.
            return False
        if self._is_over():
            return True
        for batch in self._batches():
            if self.forecast_memory:
                self.forecast_memory(batch)
                self.forecast_memory = None
            self._retry_early_validation()
            self._call_before_step()

            learning_rates = self.schedule.apply(progress.step, progress.epoch, progress.validations)
            losses = self._forward_backward_and_optimizer(batch)
            progress.step += 1
            progress.position += 1

            self.divergence.add(self.state.step.totals(losses))
            self._log(losses, learning_rates)

            should_save = self.saver.is_due_by_steps()
            if self.consensus.is_due() or (self.stop.signal and self.job.group.size == 1):
                agreed = self._meet_other_ranks()
                if agreed.signal or agreed.diverged:
                    return False
                should_save |= agreed.save
            if not self._validate_by_steps():
                return False
            if self._is_over():
                break
            if should_save:
                self.saver.save("last.pt")
        return True

    def _batches(self) -> Iterator[Batch]:
        with self.saver.saving_on_error():  # An error in the step doesn't pass through here, only one in the data.
            yield from self.monitor.watch(self.feed, samples_in)

    def _call_before_step(self) -> None:
        if self.before_step:
            with self.saver.saving_on_error():
                self.before_step(self.state.progress.step, self.state.progress.epoch)

    def _validate_by_steps(self) -> bool:
        """Validate if it is this step's turn. Returns False if a signal cut that short."""
        if self.validator and self.validator.is_due_by_steps():
            return self._validate()
        return True

    def _validate(self) -> bool:
        assert self.validator and self.early_validation
        self.early_validation.cancel()
        return self.validator.run(self._is_interrupted)

    def _forward_backward_and_optimizer(self, batch: Batch) -> Losses:
        """`Step.__call__` has all three. The runner calls it eagerly, compiled, or as a CUDA graph."""
        if self.job.recipe.config.trial.what_if == "loader_alone":
            return {}
        try:
            return self.runner.run(batch, self.state.progress.step)
        except Exception as error:
            # After an error of the link, waiting for the GPU might never end.
            if self.state.step.failed_before_updating and not isinstance(error, dist.DistError):
                self.saver.save_after_error()
            raise

    def _log(self, losses: Losses, learning_rates: dict[str, float]) -> None:
        self.monitor.log(**(losses | learning_rates))
        weighting = self.state.step.weighting
        if weighting.counts_items:
            self.monitor.count_items(weighting.latest_total)
        if self.skipped:
            for update in self.skipped:
                update.after_step()
            self._log_skipped_steps()

    def _log_skipped_steps(self) -> None:
        count = sum(update.count for update in self.skipped)
        scale = min(update.scale for update in self.skipped)
        self.monitor.log(skipped_steps=count, fp16_scale=scale)

    def _meet_other_ranks(self) -> Requests:
        """About twice a second: do what is too slow for every step, and agree on whether to stop or to save."""
        if self.skipped:
            for update in self.skipped:
                update.read()
            self._log_skipped_steps()
        self.saver.keep_folder()
        own = Requests(
            signal=self.stop.signal,
            diverged=self.divergence.diverged_at() is not None or self.saver.found_non_finite,
            save=self.saver.is_due_by_clock(),
            accumulate=self.state.step.accumulate,
        )
        agreed = self.consensus.meet(own)
        self.runner.fallbacks.accumulate_at_least(agreed.accumulate, "memory ran out on another rank")
        return agreed

    def _fill_cache(self) -> bool:
        """Returns False if a signal cut it short."""
        is_interrupted = any(self._is_interrupted() for _ in self.cache_filling)
        return not self.job.group.any(is_interrupted)

    def _retry_early_validation(self) -> None:
        if self.early_validation and self.early_validation.wants_retry(self.state.progress.step):
            self.early_validation.try_again()
            self.monitor.extend_warmup(0)

    def _is_interrupted(self) -> bool:
        self.monitor.timeline.beat()
        return self.consensus.any_rank_signalled(self.stop.signal)

    def _is_over(self) -> bool:
        progress = self.state.progress
        return progress.stopped_early or progress.step >= (self.job.plan.limits.steps or math.inf)
