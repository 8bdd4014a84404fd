"""`python -m trainer watch`, on scripts that know nothing of the trainer."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.folders import ROOT
from tests.running import TIMEOUT, Result, free_port
from tests.starting import TORCHRUN
from trainer import UserError
from trainer.monitor.reports.stored import read_records
from trainer.watch import command

PYTHON = [sys.executable]
TWO_RANKS = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]
WATCH = ["-m", "trainer", "watch", "run.dir=run"]
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def scripts(workdir):
    shutil.copytree(ROOT / "tests/watch/scripts", workdir, dirs_exist_ok=True)


def run(*words, code=0, env=None):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | (env or {})
    done = subprocess.run(words, capture_output=True, text=True, timeout=TIMEOUT, env=environment)
    assert done.returncode == code, done.stdout + done.stderr
    return Result(done.returncode, done.stdout + done.stderr, Path("run"))


def assert_counted(ranks, framework, steps, phases=()):
    """Every script trains on 96 samples for 3 epochs, validates and saves."""
    record = read_records(Path("run"))
    samples = sum(rank.warmup.samples + rank.measured.samples for rank in record.ranks)
    assert (len(record.ranks), record.facts.framework, record.step, samples) == (ranks, framework, steps, 288)
    assert {"data", "backward", "validation", "checkpoint", *phases} <= record.ranks[0].measured.seconds.keys()
    assert Path("run/report.html").is_file()
    return record


def assert_same_bits(first, second):
    torch.testing.assert_close(torch.load(first), torch.load(second), rtol=0, atol=0)


@slow
def test_a_script_keeps_its_arguments_results_and_exit_code():
    options = ["--accumulate", "2", "--workers", "1", "--exit", "3"]
    run(*PYTHON, "plain.py", *options, "--out", "alone.pt", code=3)
    watched = run(*PYTHON, *WATCH, "plain.py", *options, code=3)
    assert f"arguments: {['plain.py', *options]}" in watched.output
    assert_same_bits("weights.pt", "alone.pt")
    record = assert_counted(1, "torch", 36, ["forward", "optimizer"])
    (rank,) = record.ranks
    assert rank.facts.workers == 1 and rank.facts.flops_per_sample == {"float32": 2 * (2 * 8 * 16 + 3 * 16 * 2)}
    file, _, line = rank.facts.loader_line.rpartition(":")
    assert "loader = DataLoader(points" in Path(file).read_text().splitlines()[int(line) - 1]
    assert all(0.3 < value < 2 for _, value in watched.scalars("train/loss")) and watched.scalars("train/loss")


@slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_under_torchrun(parallel):
    options = ["--parallel", parallel, "--accumulate", "2"]
    run(*TWO_RANKS, "plain.py", *options, "--out", "alone.pt")
    run(*TWO_RANKS, *WATCH, "plain.py", *options)
    assert_same_bits("weights.pt", "alone.pt")
    record = assert_counted(2, "torch", 18, ["transfer", "waiting"])
    assert (record.status, record.facts.strategy) == ("finished", parallel)


@slow
def test_processes_that_train_apart_are_pointed_out_and_a_warm_up_gives_no_speed():
    output = run(*TWO_RANKS, *WATCH, "plain.py", "--accumulate", "24").output
    assert "each trains a model of its own" in output and "too soon to be timed, at step 3" in output
    assert json.loads(Path("run/summary.json").read_text())["samples_per_second"] is None


@slow
def test_spawned_ranks_beside_a_trainer_of_the_users_own():
    Path("project/trainer/conf").mkdir(parents=True)
    Path("project/trainer/__init__.py").touch()
    Path("project/trainer/conf/__init__.py").write_text("OWNER = 'the user'")
    late_import = "    from trainer.conf import OWNER\n    assert OWNER\n    if dist.is_initialized() and not args"
    script = Path("plain.py").read_text().replace("    if dist.is_initialized() and not args", late_import)
    Path("project/plain.py").write_text(script)
    watched = run(*PYTHON, *WATCH, "project/plain.py", "--parallel", "ddp", "--spawn", "--compile")
    record = assert_counted(2, "torch", 36, ["transfer"])
    assert record.status == "finished" and record.ranks[0].facts.local_ranks == 2
    assert "note: watch" not in watched.output


@slow
def test_the_command_is_found_in_a_folder_that_has_a_trainer_py():
    """As once installed: the .pth file is in a site folder."""
    Path("site").mkdir()
    shutil.copy(ROOT / "trainer/watch/packaging/multigpu_trainer_watch.pth", "site")
    Path("site/sitecustomize.py").write_text("import os, site; site.addsitedir(os.path.dirname(__file__))")
    Path("trainer.py").write_text("print('own trainer as', __name__)")
    Path("short.py").write_text("import trainer")
    env = {"PYTHONPATH": f"{Path('site').absolute()}:{os.environ['PYTHONPATH']}"}
    watched = run(*PYTHON, *WATCH, "short.py", env=env)
    assert "own trainer as trainer" in watched.output and "watch saw no step" in watched.output
    assert "own trainer as __main__" in run(*PYTHON, "-m", "trainer", "fit", env=env).output


@slow
@pytest.mark.parametrize(("update", "notes"), [("weight.data -= 0.1 * weight.grad", 1), ("optimizer.step()", 0)])
def test_a_loop_that_updates_by_hand_is_told_so_before_its_end(update, notes):
    Path("loop.py").write_text(f"""
import torch

weight = torch.ones(1, requires_grad=True)
optimizer = torch.optim.SGD([weight])
for x in torch.utils.data.DataLoader(torch.ones(700)):
    (weight * x).sum().backward()
    {update}
""")
    assert run(*PYTHON, *WATCH, "loop.py").output.count("no step of a torch.optim optimizer yet") == notes


@slow
def test_a_hydra_app_that_changes_its_folder_and_fails():
    Path("app.py").write_text("""
import hydra, torch

@hydra.main(version_base=None)
def main(config):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), config.lr)
    for _ in range(10):
        model(torch.ones(3)).sum().backward()
        optimizer.step()
    raise ValueError("its own error")

main()
""")
    watched = run(*PYTHON, "-m", "trainer", "watch", "app.py", "+lr=0.1", "hydra.job.chdir=true", code=1)
    (summary,) = [json.loads(path.read_text()) for path in Path("runs/app").glob("*/summary.json")]
    assert (summary["status"], summary["steps"]) == ("failed", 10) and "its own error" in watched.output


@slow
@pytest.mark.parametrize(
    ("package", "words", "ranks", "framework", "metric"),
    [
        ("lightning", [*WATCH, "with_lightning.py", "2"], 2, "lightning", "val_loss"),
        ("lightning", ["with_lightning.py", "1", "callback"], 1, "lightning", "val_loss"),
        ("transformers", [*WATCH, "with_hugging_face.py"], 1, "huggingface", "loss"),
        ("transformers", ["with_hugging_face.py", "callback"], 1, "huggingface", "loss"),
        ("accelerate", [*WATCH, "with_accelerate.py"], 1, "accelerate", None),
    ],
)
def test_frameworks(package, words, ranks, framework, metric):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    run(*PYTHON, *words, env={"MASTER_PORT": str(free_port())})
    record = assert_counted(ranks, framework, 36 // ranks, ["forward", "optimizer"])
    assert list(record.metrics) == ([metric] if metric else []) and record.status == "finished"
    if metric:
        assert [step * ranks for step, _ in record.validations[metric]] == [12, 24, 36]


@slow
def test_lightning_trains_every_epoch_of_a_watched_loader():
    if importlib.util.find_spec("lightning") is None:
        pytest.skip("needs lightning")
    output = run(*PYTHON, "with_lightning.py", "2", "loader", env={"MASTER_PORT": str(free_port())}).output
    assert "steps: 36" in output and "each reads all of it" in output


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("options", [["--accumulate", "2", "--workers", "1"], ["--parallel", "dp"]])
def test_a_script_on_a_gpu_keeps_its_results(options):
    watched = run(*PYTHON, *WATCH, "plain.py", "--device", "cuda", *options)
    if "dp" not in options:  # On one GPU, the replicas' threads draw their dropout from one generator, in any order.
        run(*PYTHON, "plain.py", "--device", "cuda", *options, "--out", "alone.pt")
        assert_same_bits("weights.pt", "alone.pt")
    record = read_records(Path("run"))
    assert record.step == (72 if "dp" in options else 36) and "note:" not in watched.output
    assert len(record.ranks[0].facts.devices) == (2 if "dp" in options else 1)
    assert {"data", "validation", "checkpoint"} <= record.ranks[0].measured.seconds.keys()


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_nccl_ranks(parallel):
    launcher = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", *WATCH, "plain.py", "--device", "cuda", "--parallel", parallel],
            env=os.environ | {"NCCL_HOSTID": f"node{node}", "NCCL_SOCKET_IFNAME": "lo"},
        )
        for node in range(2)
    ]
    assert [node.wait(TIMEOUT) for node in nodes] == [0, 0]
    record = read_records(Path("run"))
    assert (record.step, record.facts.strategy) == (36, parallel) and record.ranks[1].measured.share("transfer") > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs a script"),
        (["plian.py"], "Did you mean plain.py"),
        (["run.dri=x", "plain.py"], "Did you mean run.dir"),
        (["--epochs", "3", "plain.py"], "go after its name"),
        (["log.every_steps=0", "plain.py"], "1 or more"),
        (["profile=maybe", "plain.py"], "true or false"),
        (["run.dir=s3://bucket/run", "plain.py"], "is a URL"),
        (["run.dir=plain.py", "plain.py"], "is a file"),
    ],
)
def test_a_mistake_names_its_cure(arguments, message):
    with pytest.raises(UserError, match=message):
        command.main(arguments)
