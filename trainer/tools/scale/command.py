"""`python -m trainer scale recipe=NAME [key=value ...]`"""

import dataclasses
import shlex
from collections.abc import Sequence

from trainer.config.command_line import without
from trainer.config.schema import Config
from trainer.messages import UserError
from trainer.monitor.reports.folder import tool_folder
from trainer.monitor.reports.terminal import print_table, say
from trainer.tools.output_files import make_way_for
from trainer.tools.scale.curve import Curve, make_curve
from trainer.tools.scale.projection import Link
from trainer.tools.scale.recommendation import inconclusive
from trainer.tools.scale.rehearsal import Rehearsals
from trainer.tools.scale.rehearsal_report import rehearsal_tables
from trainer.tools.scale.report import print_curve, write_curve
from trainer.tools.scale.setups import Setup, fixed_batches, plan_setups
from trainer.tools.scale.survey import Survey
from trainer.tools.trial_arguments import load_job, tool_parser
from trainer.tools.trials.doubt import Cause, Doubt
from trainer.tools.trials.runner import TrialRunner, refuse_several_ranks

ABOUT = "Measure how the job scales over this host's devices."
ASSUMED_LATENCY_US = 25.0  # for scale.link_gbps, which gives only the bandwidth


def main(arguments: Sequence[str]) -> int:
    """Measure, then save and print the curve, and return the exit code. Ctrl-C still reports what was measured."""
    refuse_several_ranks("scale")
    job = load_job(tool_parser("scale", ABOUT).parse_intermixed_args(arguments))
    config = job.config
    setups = plan_setups(config, job.gpus)
    folder = tool_folder(config.run.dir, f"{config.recipe['name']}-scale")
    shared_arguments = without(job.arguments, "strategy=", "devices=")  # Each setup has its own.
    runner = TrialRunner(config, job.gpus, shared_arguments, folder, config.scale.budget_seconds)
    rehearsals = Rehearsals(config, runner)
    survey = Survey(config.scale, runner, setups, job.gpus, rehearsals.run_round, config.strategy == "fsdp")

    say(f"Measuring {len(setups)} setups, {config.scale.repeats} times each, into {folder}", "bold")
    exit_code = 0
    try:
        survey.run()
        rehearsals.repeat_disturbed()
    except KeyboardInterrupt:
        survey.notes.append("It was interrupted, so some trials are missing.")
        exit_code = 130
    if not any(setup.runs for setup in setups):
        if rehearsals.results_alone():
            _print_rehearsals_alone(rehearsals, [*survey.notes, *rehearsals.notes()])
        elif not exit_code:
            failures = [f"The trial on one device failed: {setups[0].problem}"]
            if config.strategy == "fsdp":
                failures += [*survey.notes[1:], *rehearsals.notes()]
            raise UserError("\n".join([*failures, runner.advice_after_failure("scale.budget_seconds")]))
        return exit_code

    curve = _curve_of(survey, rehearsals, setups, config, runner.arguments)
    make_way_for(folder, "scale.json", "report.html")
    write_curve(folder, curve)
    say(f"Report: {folder / 'report.html'}   (tensorboard --logdir {shlex.quote(str(folder / 'curves'))})\n")
    print_curve(curve)
    return exit_code


def _print_rehearsals_alone(rehearsals: Rehearsals, notes: list[str]) -> None:
    say("\nOnly the rehearsals ran on this host, so there is no curve. Each trial's folder has its report.\n", "bold")
    for table in rehearsal_tables(rehearsals.results_alone()):
        print_table(table)
    for note in notes:
        say(f"\n{note}")


def _curve_of(
    survey: Survey, rehearsals: Rehearsals, setups: list[Setup], config: Config, arguments: list[str]
) -> Curve:
    user_link = None
    if config.scale.link_gbps:
        user_link = Link("the link that you gave", config.scale.link_gbps, ASSUMED_LATENCY_US)
    if config.strategy != "auto":  # A config file may have set it, and then the advice has to override it.
        arguments = [*arguments, f"strategy={config.strategy}"]
    curve = make_curve(
        runs=[run for setup in setups for run in setup.runs],
        default_batch=fixed_batches(config)[0],
        arguments=arguments,
        local_link=survey.link,
        user_link=user_link,
        batch_grows=bool(config.train.batch_per_device),
    )
    baseline_run = next(setup.runs[0] for setup in setups if setup.runs)
    lacks_comparison = max(point.world_size for point in curve.points) == 1 and setups[-1].devices > 1
    if lacks_comparison and survey.ran_out_of_time:
        doubt = Doubt(Cause.TOO_FEW_TRIALS, "Only one device was measured in time.", "Raise scale.budget_seconds.")
        doubts = [*curve.recommendation.doubts, doubt]
        curve = dataclasses.replace(curve, recommendation=inconclusive(curve.points, doubts))
    return dataclasses.replace(
        curve,
        what_ifs=survey.what_ifs(),
        notes=[*survey.notes, *rehearsals.notes(), *curve.notes],
        rehearsals=rehearsals.results(curve.points[0], baseline_run, survey.link, user_link),
    )
