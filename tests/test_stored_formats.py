"""What a release wrote must open in every later one. The fixtures are never regenerated."""

import json
import shutil
from pathlib import Path

from tests.reference import plain_loop
from tests.running import assert_same_weights, command

FIXTURE = Path(__file__).with_name("fixtures") / "format1"


def test_a_format_1_run_resumes_from_its_own_config():
    shutil.copytree(FIXTURE, "run")
    run = command(["--config", "run/config.yaml", "train.max_steps=8"])
    assert "at step 4" in run.output
    assert_same_weights(run.checkpoint()["model"], plain_loop(8)[0])


def test_format_1_records_give_the_same_summary():
    shutil.copytree(FIXTURE, "run")
    stored, rebuilt = json.loads((FIXTURE / "summary.json").read_text()), command(["report", "run"]).summary
    for key in ("strategy", "world_size", "steps", "samples_per_second", "metrics", "settings", "findings"):
        assert rebuilt[key] == stored[key]
    assert rebuilt["ranks"][0]["time"] == stored["ranks"][0]["time"]
