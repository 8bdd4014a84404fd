"""Chooses among the measured points: how many devices to use, with which strategy, and by what command."""

from dataclasses import dataclass, field

from trainer.config.command_line import command_line, without
from trainer.monitor.measure.records import RunRecord
from trainer.tools.scale.points import LOST_TO, Point
from trainer.tools.scale.setups import batch_overrides, placement_overrides
from trainer.tools.trials.doubt import Doubt, explain

WORTH_MORE_DEVICES = 1.1  # the least speed-up for which more devices are recommended
WORTH_A_CHANGE = 1.03  # and another setup on as many
GOOD_EFFICIENCY = 0.9
POOR_EFFICIENCY = 0.6
LONG_DATA_WAIT = 0.2  # as a share of the time
WHY_SLOWER = "a smaller batch on each device, ranks that slow each other down, or a CUDA graph or compile that it lacks"


@dataclass(frozen=True)
class Recommendation:
    """The setup to use. The fields are keys in scale.json."""

    strategy: str
    world_size: int
    text: str
    command: str | None  # None for a user's own loop, and without a conclusion
    conclusive: bool = True  # If not, the setup is only the baseline, and no advice.
    doubts: list[Doubt] = field(default_factory=list)


def recommend(points: list[Point], baseline: RunRecord, arguments: list[str], batch_grows: bool) -> Recommendation:
    """Pick a point and explain the choice. `baseline` is the first point's run, and the rest is as for `make_curve`."""
    first = points[0]
    best = choose(points)
    largest = max(_choices(points), key=lambda point: (point.world_size, point.samples_per_second))

    sentences = _explain(first, best, largest)
    next_step = _next_step(first, best, largest, data_wait=baseline.ranks[0].tally.share("data"))
    if next_step:
        sentences.append(next_step)
    command = _command(best, first, arguments, batch_grows) if baseline.facts.config else None
    return Recommendation(best.strategy, best.world_size, " ".join(sentences), command)


def inconclusive(points: list[Point], doubts: list[Doubt], with_hint: bool = False) -> Recommendation:
    """What is said in place of advice. `with_hint` adds which setup came out best."""
    first = points[0]
    best = choose(points)
    text = f"Inconclusive. {explain(doubts)}"
    if with_hint and len(points) > 1:
        text += f" The disturbance was mild, and the runs lean towards {best.label}."
    return Recommendation(first.strategy, first.world_size, text, None, conclusive=False, doubts=doubts)


def choose(points: list[Point]) -> Point:
    """Going from few devices to many, a point takes over if it is faster by enough."""
    best = points[0]
    for point in _choices(points):
        margin = WORTH_MORE_DEVICES if point.world_size > best.world_size else WORTH_A_CHANGE
        if point.samples_per_second > margin * best.samples_per_second:
            best = point
    return best


def _choices(points: list[Point]) -> list[Point]:
    """A growing batch changes the optimization, so it is recommended only when nothing else was measured."""
    first = points[0]
    same_batch = [point for point in points if point.batch_size == first.batch_size]
    if any(point.world_size > first.world_size for point in same_batch):
        return same_batch
    return points


def _explain(first: Point, best: Point, largest: Point) -> list[str]:
    """Sentences on what to use, and on what holds the largest setup back."""
    devices = "one device" if best.world_size == 1 else f"{best.world_size} devices with {best.strategy}"
    has_several_sizes = largest.world_size != first.world_size
    if not has_several_sizes:
        sentences = [f"Only {devices} could be measured, so there are no device counts to compare."]
    elif best is first:
        sentences = [f"Use {devices}."]
    else:
        sentences = [f"Use {devices}: {best.speedup:.2f} times the speed, at {best.efficiency:.0%} efficiency."]

    if has_several_sizes and largest.efficiency < GOOD_EFFICIENCY:
        cause = largest.main_loss
        loss = f"loses {largest.lost[cause]:.0%} of its ideal speed to {LOST_TO[cause]}"
        if cause == "compute":
            loss += f" ({WHY_SLOWER})"
        if largest is best:
            sentences.append(f"{largest.label} {loss}.")
        else:
            speed = f"reaches {largest.speedup:.2f} times the speed of {first.label}"
            sentences.append(f"{largest.label} {speed}, and {loss}.")
    if best.batch_size != first.batch_size:
        sentences.append(f"This advice means a global batch of {best.batch_size}, which changes training results.")
    return sentences


def _next_step(first: Point, best: Point, largest: Point, data_wait: float) -> str | None:
    """What else the user could do, if anything. `data_wait` is the share of its time that the baseline waits."""
    if data_wait > LONG_DATA_WAIT:
        return f"But {first.label} already waits {data_wait:.0%} of the time for data: run `tune` first."
    if largest is not best and largest.finding and largest.main_loss in ("data", "waiting"):
        return f"Fix what keeps {largest.label} waiting and measure again: more devices may then be worth it."
    if largest.efficiency < POOR_EFFICIENCY:
        return "For several experiments, launch/experiments.sh gets more done: it gives each its own device."
    return None


def _command(point: Point, first: Point, arguments: list[str], batch_grows: bool) -> str:
    """The user's command, changed to run as `point` did."""
    had_strategy = without(arguments, "strategy=") != arguments  # Dropping it may leave a config file's in force.
    arguments = without(arguments, "strategy=", "devices=", "trial.")
    if point.world_size > first.world_size and (point.batch != "global" or batch_grows):
        set_global_batch, unset_batch_per_device = batch_overrides("global", point.batch_size)
        arguments = [*without(arguments, "train.batch_"), set_global_batch]
        if batch_grows:  # A --config file may set it, so dropping the argument isn't enough.
            arguments.append(unset_batch_per_device)
    if had_strategy or point.strategy in ("dp", "fsdp"):
        arguments += placement_overrides(point.strategy, point.world_size)
    processes_per_node = point.world_size // point.nodes if point.strategy in ("ddp", "fsdp") else 1
    return command_line(arguments, processes_per_node, point.nodes)
