"""When to validate, and what follows from the result: a new best.pt, the recipe's hook, or the end of the run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from trainer import recipe as public
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.state import TrainingState
from trainer.data.order import derive_seed
from trainer.distributed.sharding import Whole
from trainer.messages import UserError, notice
from trainer.monitor import Monitor
from trainer.recipe_hooks import find_hook
from trainer.speedups.runner import StepRunner
from trainer.training.job import Job
from trainer.training.lookahead import Lookahead
from trainer.training.scoring import describe_score, noticing_collected_values, score_of
from trainer.training.validation import Validation, evaluating


@dataclass
class Validator:
    """Every rank validates its share, and all come to the same conclusions."""

    job: Job
    state: TrainingState
    feed: Lookahead  # of the validation data
    validation: Validation
    weights: Whole
    runner: StepRunner
    saver: Saver
    monitor: Monitor
    keeps_history: bool  # for a scheduler that follows the validations

    def is_due_by_steps(self) -> bool:
        every = self.job.plan.limits.validate_every_steps
        return bool(every) and self.state.progress.step % every == 0 and self._has_new_weights()

    def is_due_after_epoch(self, is_last: bool) -> bool:
        every = self.job.plan.limits.validate_every
        is_turn = bool(every) and (self.state.progress.epoch + 1) % every == 0
        return (is_last or is_turn) and self._has_new_weights()

    def run(self, is_interrupted: Callable[[], bool]) -> bool:
        """Returns False if a signal cut the validation short. It may set `progress.stopped_early`."""
        progress = self.state.progress
        with self.saver.saving_on_error(may_change_weights=True):
            metrics = self._measure(is_interrupted)
            if metrics is None:
                return False
            if metrics or self.job.group.any(self.feed.batches_read > 0):
                self._conclude(metrics)
                self._print_text_sample()
            else:
                notice(
                    "WARNING: a validation had no samples, so it doesn't count. "
                    "A validation stream must start anew each time that it is iterated."
                )
        progress.validated_at = progress.step
        return True

    def _has_new_weights(self) -> bool:
        """A resume may land on a step whose validation has counted already."""
        return self.state.progress.step != self.state.progress.validated_at

    def _measure(self, is_interrupted: Callable[[], bool]) -> dict[str, float] | None:
        step = self.state.step
        models = {"": self.state.model}
        if step.ema:
            models["ema_"] = step.ema.model
        with (
            self.monitor.phase("validation"),
            self.runner.outside_training(),
            step.weights_for_evaluation(),
            noticing_collected_values(self.job.recipe, self.job.group.size),
        ):
            recover = self.runner.fallbacks.change_batches
            return self.weights.evaluate(lambda: self.validation(models, is_interrupted, self.runner.split, recover))

    def _conclude(self, metrics: dict[str, float]) -> None:
        """best.pt is saved before the validation counts for anything else, so a resume from it validates again."""
        progress = self.state.progress
        progress.metrics = metrics
        self.monitor.log_metrics(metrics, progress.step)
        score = self.job.group.broadcast(score_of(self.job.recipe, metrics))
        if score is not None:
            self._keep_if_best(score)
        elif self.job.recipe.config.train.patience or self.keeps_history:
            raise UserError(
                "train.patience and ReduceLROnPlateau need a score. Give the recipe a score(self, metrics)."
            )

        wants_to_stop = self._ask_recipe(metrics)
        if score is not None and self.keeps_history:
            progress.validations.append([metrics.get("loss", -score), score])
        is_out_of_patience = score is not None and self._count_against_patience(score)
        if wants_to_stop or is_out_of_patience:
            progress.stopped_early = True
            reason = f"{progress.stale_validations} validation(s) in a row had no better score (train.patience)"
            reason = "the recipe's after_validation asks for it" if wants_to_stop else reason
            notice(f"Finishing at step {progress.step:,}: {reason}.")

    def _keep_if_best(self, score: float) -> None:
        progress = self.state.progress
        is_best = score > _or_lowest(progress.best_score)
        if is_best:
            progress.best_score = score
            progress.best_step = progress.step
        name = describe_score(self.job.recipe, progress.metrics, score)
        self.monitor.log_score(progress.step, name, score, progress.best_score, progress.best_step)
        if is_best:
            self.saver.save("best.pt")
        else:
            self.saver.retry_best()

    def _print_text_sample(self) -> None:
        """Under FSDP, rank 0 needs the others' shards."""
        hook = find_hook(self.job.recipe, "text_sample")
        if hook is None:
            return
        model = self.state.model
        with self.monitor.phase("validation"), self.runner.outside_training(), evaluating([model]):
            text = self.weights.evaluate(lambda: hook(model) if self.job.group.rank == 0 else None)
        if text:
            notice(f"Sample at step {self.state.progress.step:,}: {text!r}")

    def _ask_recipe(self, metrics: dict[str, float]) -> bool:
        """Call its `after_validation`. Returns whether that wants the run to end, on any rank."""
        hook = find_hook(self.job.recipe, "after_validation")
        if hook is None:
            return False
        progress = self.state.progress
        seed = derive_seed(self.job.recipe.config.seed, "after_validation", progress.step)
        with self.monitor.phase("validation"), self.runner.outside_training(shared_seed=seed):
            answer = hook(self.state.model, dict(metrics), public.Progress(progress.step, progress.epoch))
        return self.job.group.any(bool(answer))

    def _count_against_patience(self, score: float) -> bool:
        """It has its own record: after a resume, best.pt may hold a score from a step that is yet to be repeated."""
        progress = self.state.progress
        if score > _or_lowest(progress.score_to_beat):
            progress.score_to_beat = score
            progress.stale_validations = 0
        else:
            progress.stale_validations += 1
        return progress.stale_validations >= (self.job.recipe.config.train.patience or math.inf)


def _or_lowest(score: float | None) -> float:
    return -math.inf if score is None else score
