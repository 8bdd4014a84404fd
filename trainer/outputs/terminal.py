"""The plan, the live display (plain lines when piped) and the closing summary."""

import time
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainer.config.typed import spell
from trainer.measure.records import RunRecord, Tally, Window, throughput
from trainer.outputs.columns import HARDWARE, LIVE, SHARES, device_rows, duration_text, present, rate_text

MOST_ROWS = 8
REDRAW_SECONDS, LINE_SECONDS = 0.5, 10.0


def console() -> Console:
    plain = Console(markup=False, highlight=False, emoji=False)
    return plain if plain.is_terminal else Console(markup=False, highlight=False, emoji=False, width=400)


def say(text: str, style: str = "") -> None:
    """A paragraph that the terminal wraps, so that commands and paths in it can be copied whole."""
    console().print(text, style=style, soft_wrap=True)


def print_table(table: Table) -> None:
    out = console()
    with out.capture() as captured:
        out.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def new_table(*titles: str, left: int = 1) -> Table:
    table = Table(box=None, header_style="dim", pad_edge=False, show_header=any(titles), padding=(0, 1, 0, 0))
    for index, title in enumerate(titles):
        table.add_column(title, justify="left" if index < left else "right", overflow="fold")
    return table


class Terminal:
    def __init__(self, folder: Path, run: RunRecord) -> None:
        self._folder, self._run, self._console = folder, run, console()
        self._live: Live | None = None
        self._warming = True
        self._shown_at = self._metrics_at = -LINE_SECONDS
        say(f"Run folder: {folder}   (tensorboard --logdir {folder})", "bold")
        table = new_table("", "", "", left=3)
        for name, setting in run.facts.settings.items():
            table.add_row(f"  {name}", Text(spell(setting["value"]), "cyan"), Text(setting["reason"], "dim"))
        if run.facts.settings:
            print_table(table)

    def windows(self, windows: list[Window], values: dict[str, float]) -> None:
        # A user's own loop has its own progress display.
        interactive = self._console.is_terminal and bool(self._run.facts.config)
        warmed_up, self._warming = self._warming and not windows[0].warmup, windows[0].warmup
        if time.monotonic() - self._shown_at < (REDRAW_SECONDS if interactive else LINE_SECONDS) and not warmed_up:
            return
        self._shown_at = time.monotonic()
        headline = self._headline(windows, values)
        rows = _rows([(window.rank, window.tally) for window in windows])
        if not interactive:
            columns = present([SHARES[0], *HARDWARE], [tally for _, tally in rows])
            cells = [
                f"{name}: " + ", ".join(f"{c.title} {c.text(t)}" for c in columns if c.text(t)) for name, t in rows
            ]
            print(" | ".join([headline, *cells]), flush=True)
            return
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)
            self._live.start()
        total = self._run.facts.total_steps
        bar: list[RenderableType] = [ProgressBar(total, self._run.step, width=60), Text()] if total else []
        self._live.update(Group(Text(headline, "bold"), *bar, _rank_table(rows, len(windows))), refresh=True)

    def metrics(self, step: int, metrics: dict[str, float]) -> None:
        if time.monotonic() - self._metrics_at >= 1.0:
            self._metrics_at = time.monotonic()
            print(f"validation at step {step:,}: {_pairs(metrics)}", flush=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        run, first = self._run, self._run.ranks[0]
        if run.status == "failed" or not run.samples_per_second:
            return
        warmup = f"after {duration_text(first.warmup.wall)} of warm-up" if first.measured.steps else "all in warm-up"
        say(
            f"\n{run.status.capitalize()} at step {run.step:,}: {rate_text(run.samples_per_second)} samples/s {warmup}",
            "bold",
        )
        if run.metrics:
            say(f"Validation: {_pairs(run.metrics)}")
        print_table(_rank_table(_rows([(rank.rank, rank.tally) for rank in run.ranks]), len(run.ranks)))

    def _headline(self, windows: list[Window], values: dict[str, float]) -> str:
        run, facts = self._run, self._run.facts
        parts = [f"step {run.step:,}" + (f"/{facts.total_steps:,}" if facts.total_steps else "")]
        if facts.steps_per_epoch:
            parts.append(f"epoch {(run.step - 1) // facts.steps_per_epoch + 1}")
        parts += [f"{name} {value:.4g}" for name, value in values.items()]
        rate, measured = throughput([window.tally for window in windows]), run.ranks[0].measured
        if windows[0].warmup or not rate:
            return "  ".join([*parts, "warming up"])
        parts.append(f"{rate_text(rate)} samples/s")
        if facts.total_steps:
            parts.append(f"{duration_text((facts.total_steps - run.step) * measured.wall / measured.steps)} left")
        return "  ".join(parts)


def _rows(ranks: list[tuple[int, Tally]]) -> list[tuple[str, Tally]]:
    if len(ranks) > MOST_ROWS:  # The ranks that wait least are the ones that the others wait for.
        ranks = sorted(sorted(ranks, key=lambda rank: rank[1].share("waiting"))[:MOST_ROWS], key=lambda rank: rank[0])
    return [row for rank, tally in ranks for row in device_rows(rank, tally)]


def _rank_table(rows: list[tuple[str, Tally]], ranks: int) -> Table:
    columns = present(LIVE, [tally for _, tally in rows])
    table = new_table("", *(f" {column.title}" for column in columns))
    for name, tally in rows:
        table.add_row(name, *(f" {column.text(tally)}" for column in columns))
    if ranks > MOST_ROWS:
        table.caption = f"the {MOST_ROWS} of {ranks} ranks that wait least"
    return table


def _pairs(values: dict[str, float]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items())
