"""The global batch and the length of the run."""

from dataclasses import dataclass

from trainer.config.schema import Config
from trainer.messages import UserError
from trainer.plan.facts import Setting, Workload, choose


@dataclass(frozen=True)
class Batching:
    batch_size: Setting[int]
    accumulate: Setting[int]
    steps_per_epoch: int | None  # None for a stream of unknown length
    total_steps: int | None
    warmup_steps: int

    @property
    def repeats(self) -> bool:
        """Whether samples are used more than once."""
        return (self.total_steps or 0) > (self.steps_per_epoch or 0)


@dataclass(frozen=True)
class Limits:
    """How far this process goes. A trial is planned like the whole run, and is one epoch that ends by the clock."""

    steps: int | None
    epochs: int | None
    validate_every: int
    by_clock: bool = False  # It then saves nothing.


def plan_limits(config: Config, batching: Batching) -> Limits:
    if config.trial.seconds:
        return Limits(None, 1, 0, by_clock=True)
    return Limits(batching.total_steps, config.train.epochs, config.train.validate_every)


def plan_batches(config: Config, replicas: int, work: Workload) -> Batching:
    train = config.train
    if train.batch_per_device:
        size = train.batch_per_device * replicas
        reason = f"global: {train.batch_per_device} per device x {replicas}, so it grows with the devices"
    else:
        size = train.batch_size or 0
        each = f"{size // replicas}" + (f" or {size // replicas + 1}" if size % replicas else "")
        reason = "global" + (f": {each} on each of {replicas} devices" if replicas > 1 else "")
    accumulate = choose(train.accumulate, 1, "raised if memory runs out")

    if size < replicas * accumulate.value:
        raise UserError(
            f"A batch of {size} can't be split over {replicas} device(s) and {accumulate.value} micro-batch(es). "
            f"Set train.batch_size={replicas * accumulate.value} or more, or use fewer of either."
        )
    if work.samples is not None and work.samples < size:
        raise too_few_samples(work.samples, size)
    per_epoch = None if work.samples is None else work.samples // size
    total = run_length(train.max_steps, train.epochs, per_epoch)
    if total is None and config.optim.schedule == "cosine":
        raise UserError(
            "A cosine schedule needs the run's length. Set train.max_steps, or give the data set a __len__."
        )
    if per_epoch is None and config.optim.warmup_epochs:
        raise UserError("optim.warmup_epochs needs the length of an epoch. Give the data set a __len__.")
    return Batching(
        Setting(size, reason), accumulate, per_epoch, total, round(config.optim.warmup_epochs * (per_epoch or 0))
    )


def run_length(max_steps: int | None, epochs: int | None, steps_per_epoch: int | None) -> int | None:
    return min(filter(None, [max_steps, epochs and steps_per_epoch and epochs * steps_per_epoch]), default=None)


def too_few_samples(samples: int, batch_size: int) -> UserError:
    cure = f"Set train.batch_size={samples} or less, or add data." if samples else "Check data.path and the recipe."
    return UserError(f"The training set has {samples} samples, too few for one step of {batch_size}. {cure}")
