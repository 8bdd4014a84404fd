"""FSDP reaches a plain loop's weights, and its checkpoints open on any number of ranks and under any strategy."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from tests.folders import FIXTURES, USER_RECIPES
from tests.reference import SGD
from tests.running import assert_same_weights, command, train, train_on_two_nodes
from tests.user_recipes.tokens import sentences
from trainer import UserError, torch_compat
from trainer.checkpoint.reader import load_checkpoint
from trainer.checkpoint.shards import remove_unused_shards
from trainer.config.schema import Config, SpeedConfig
from trainer.plan.memory import shard_ranks, state_bytes
from trainer.speedups.recomputation import recompute
from trainer.step.blocks import find_blocks
from trainer.training.model_memory import check_fit

JOB = f"{SGD} recipe=layered train.batch_size=12 train.clip_norm=0.5 train.ema_decay=0.5"
GB = 10**9
slow = pytest.mark.slow


@pytest.fixture
def plain(monkeypatch):
    """Gives the weights, their moving average and the validation's results after that many steps."""
    monkeypatch.syspath_prepend(USER_RECIPES)
    from tests.user_recipes.layered import Layered

    def run(steps, val_samples=11):
        torch.manual_seed(0)
        recipe = Layered()
        model = recipe.model()
        average = copy.deepcopy(model.state_dict())
        words, targets = sentences(36)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)
        for step in range(steps):
            model.blocks[0].requires_grad_(step >= 2)
            chosen = np.random.default_rng([0, step // 3]).permutation(36).reshape(3, 12)[step % 3]
            optimizer.zero_grad()
            recipe.loss(model, (words[chosen], targets[chosen])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            average = {name: (average[name] + value) / 2 for name, value in model.state_dict().items()}
        batch = sentences(val_samples)
        metrics = {
            "depth": recipe.metrics(model, batch)["depth"].mean().item(),
            "loss": recipe.loss(model, batch).item(),
        }
        return model.state_dict(), average, metrics

    return run


def assert_is_plain(run, expected):
    weights, average, metrics = expected
    checkpoint = load_checkpoint(run.folder / "checkpoints/last.pt")
    assert_same_weights(checkpoint["model"], weights)
    assert_same_weights(checkpoint["ema"], average)
    assert {name: run.summary["metrics"][name] for name in metrics} == pytest.approx(metrics, abs=1e-5)


@slow
def test_a_run_moves_between_rank_counts_and_strategies(plain):
    stages = [
        (2, "strategy=fsdp train.accumulate=3 checkpoint.every_steps=1"),
        (3, "strategy=fsdp train.accumulate=2 speed.activation_checkpointing=true"),
        (2, "strategy=ddp"),
        (1, "strategy=fsdp speed.fused_optimizer=true"),
        (1, "strategy=single"),
    ]
    for steps, (ranks, options) in zip((4, 7, 8, 10, 11), stages, strict=True):
        run = train(f"{JOB} train.max_steps={steps} {options}", ranks)
        assert_is_plain(run, plain(steps))
        assert "WARNING" not in run.output and "Warning" not in run.output
        if ranks == 3:
            assert "3 block(s) and the rest over 3 rank(s)" in run.output
            assert run.summary["ranks"][0]["time"]["communication"] > 0
            shutil.copy("run/checkpoints/last.pt", "run/checkpoints/KEEP.pt")
            scores = json.loads(command(["evaluate", "run/checkpoints/last.pt", "--json"]).output.splitlines()[-1])
            assert scores == pytest.approx(run.summary["metrics"], abs=1e-5)
    named = {torch.load(path).get("shards") for path in Path("run/checkpoints").glob("*.pt")} - {None}
    assert {path.name for path in Path("run/checkpoints").glob("shards-*")} == named
    assert_same_weights(load_checkpoint(Path("run/checkpoints/KEEP.pt"))["model"], plain(7)[0])


@slow
def test_fused_adam_on_the_ranks_parts_gives_one_processs_weights():
    job = f"{JOB} train.max_steps=4 optim.name=adamw optim.lr=0.001 speed.fused_optimizer=true train.validate_every=0"
    runs = [train(f"{job} strategy=fsdp", ranks=2), train(job, folder="whole")]
    assert_same_weights(*(load_checkpoint(run.folder / "checkpoints/last.pt")["model"] for run in runs))


@slow
def test_a_rank_whose_first_batch_has_nothing_to_learn_from_adds_no_gradient():
    job = f"{JOB} recipe.habit=masked train.max_steps=2 train.validate_every=0"
    runs = [train(f"{job} strategy=fsdp", ranks=2), train(job, folder="whole")]
    assert_same_weights(*(load_checkpoint(run.folder / "checkpoints/last.pt")["model"] for run in runs))


@slow
def test_a_rank_with_nothing_to_validate_serves_the_other_and_damaged_shards_are_passed_over(plain):
    job = f"{JOB} strategy=fsdp recipe.val_samples=1 checkpoint.every_steps=2 train.max_steps=3"
    shards = train(job, ranks=2).checkpoint()["shards"]
    os.truncate(next(Path("run/checkpoints", shards).glob("*.distcp")), 100)
    run = train(job, ranks=2)
    assert "is cut short" in run.output and "Resuming from step-000000002.pt" in run.output
    assert_same_weights(load_checkpoint(Path("run/checkpoints/last.pt"))["model"], plain(3)[0])
    assert run.summary["metrics"]["depth"] == pytest.approx(plain(3, 1)[2]["depth"], abs=1e-5)


@slow
@pytest.mark.parametrize("step", [0, 4])
def test_ranks_that_run_different_blocks_are_stopped_and_save_nothing(step):
    job = f"{JOB} strategy=fsdp recipe.skips_from={step} train.max_steps=6 train.validate_every=0"
    assert "Turn off LayerDrop" in train(job, ranks=2, check=False).error()
    assert not list(Path("run").glob("checkpoints/*.pt"))


@slow
@pytest.mark.parametrize(
    ("habit", "cure"),
    [("penalty", "speed.blocks=[]"), ("clamp", "before_step"), ("turns", "different weights"), ("meta", "as usual")],
)
def test_a_habit_that_fsdp_would_get_wrong_stops_the_run(habit, cure):
    assert cure in train(f"{JOB} strategy=fsdp train.accumulate=2 recipe.habit={habit}", ranks=2, check=False).error()


@slow
def test_ranks_without_a_shared_folder_are_stopped_at_the_start():
    apart = """
import os, trainer.checkpoint.shards
trainer.checkpoint.shards.SHARED_SECONDS = 0
class Apart(Layered):
    def __init__(self):
        os.makedirs(os.environ["RANK"])
        os.chdir(os.environ["RANK"])
"""
    Path("apart.py").write_text(Path("layered.py").read_text() + apart)
    assert "all nodes share" in train(f"{JOB} recipe=apart strategy=fsdp", ranks=2, check=False).error()


def test_no_shards_are_deleted_while_a_checkpoint_cant_be_read():
    shards = Path("shards-000000001-abcdef")
    shards.mkdir()
    Path("last.pt").write_bytes(b"unreadable for now")
    remove_unused_shards(Path())
    assert shards.exists()
    torch.save({"shards": "others"}, "last.pt")
    remove_unused_shards(Path())
    assert not shards.exists()


@slow
@pytest.mark.skipif(not torch_compat.CAN_COMPILE_BACKWARD_EARLY, reason="this torch compiles backward when it runs")
def test_blocks_and_head_are_compiled_once_and_one_ranks_failure_leaves_all_eager():
    job = f"{SGD} recipe=compiled_layers train.batch_size=12 train.max_steps=5 train.validate_every=0"
    compiled = train(f"{job} strategy=fsdp speed.compile=true", folder="compiled")
    assert Path("graphs0").read_text().split() == ["block", "loss"]
    assert compiled.summary["settings"]["compile"]["value"] is True

    failed = train(f"{job} strategy=fsdp speed.compile=true recipe.fails_on=1", 2, "failed")
    assert "compile=false: it failed" in failed.output and "Traceback" not in failed.output
    expected = train(job).checkpoint()["model"]
    for run in (compiled, failed):
        assert_same_weights(load_checkpoint(run.folder / "checkpoints/last.pt")["model"], expected)


@slow
def test_two_nodes_each_hold_a_copy(plain):
    patch = (
        "import trainer.training.parallelism as module\nmodule.shard_ranks = lambda *_: 2\n"  # as nodes of two would
    )
    Path("nodes.py").write_text(Path("layered.py").read_text() + patch)
    run = train(f"{JOB} recipe=nodes strategy=fsdp train.max_steps=4", ranks=4)
    assert "over 2 rank(s), and each of the 2 nodes has a copy" in run.output
    assert_is_plain(run, plain(4))


@slow
def test_transformers_generate_validates_every_sample():
    pytest.importorskip("transformers")
    Path("gpt.py").write_text("""
import torch
from transformers import GPT2Config, GPT2LMHeadModel
from trainer import Recipe
class Gpt(Recipe):
    def dataset(self, split):
        return list(torch.randint(50, (8 if split == "train" else 5, 9)))
    def model(self):
        size = dict(vocab_size=50, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(GPT2Config(**size))
    def loss(self, model, batch):
        return model(batch, labels=batch).loss
    def metrics(self, model, batch):
        return {"text": torch.stack([model.generate(x[None], max_new_tokens=1 + int(x[0]) % 4).sum() for x in batch])}
""")
    job = "recipe=gpt train.batch_size=4 train.max_steps=2"
    sharded = train(f"{job} strategy=fsdp speed.activation_checkpointing=true", ranks=2)
    assert sharded.summary["metrics"] == pytest.approx(train(job, 2, "ddp").summary["metrics"], abs=1e-5)


@slow
def test_a_format_3_run_resumes_in_one_process(plain):
    shutil.copytree(FIXTURES / "format3", "run")
    run = command(["--config", "run/config.yaml", "strategy=single", "train.max_steps=7", "train.validate_every=1"])
    assert "at step 4" in run.output
    assert_is_plain(run, plain(7))


@pytest.mark.gpu
def test_two_nccl_ranks(plain):
    assert_is_plain(train_on_two_nodes(f"{JOB} strategy=fsdp train.accumulate=2 train.max_steps=7"), plain(7))


def test_blocks_are_the_repeated_modules_or_the_named_ones():
    with torch.device("meta"):
        resnet = torchvision.models.resnet18()
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 3)
    assert [type(block).__name__ for block in find_blocks(resnet)] == ["BasicBlock"] * 8
    scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2)))
    assert not find_blocks(nn.Sequential(scripted, copy.deepcopy(scripted)))
    assert find_blocks(encoder) == list(encoder.layers)
    assert find_blocks(resnet, ["Linear"]) == [resnet.fc]
    with pytest.raises(UserError, match="Did you mean BasicBlock"):
        find_blocks(resnet, ["BasicBlok"])


def test_recomputing_keeps_fewer_activations_and_changes_neither_gradients_nor_statistics():
    def block():
        return nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh()
        )

    kept = nn.Sequential(block(), block())
    for buffer in kept[0][0].buffers():  # so that each pass moves them
        buffer.normal_()
    recomputed = copy.deepcopy(kept)
    assert recompute(recomputed, find_blocks(recomputed))
    saved = {kept: [], recomputed: []}
    for model, tensors in saved.items():
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda one, tensors=tensors: tensors.append(0) or one, lambda one: one
        ):
            loss = model(torch.randn(8, 4)).sum()
        loss.backward()
    assert len(saved[recomputed]) < len(saved[kept]) / 3
    assert_same_weights(recomputed.state_dict(), kept.state_dict(), tolerance=0)
    gradients = [[parameter.grad for parameter in model.parameters()] for model in saved]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_a_model_that_wont_fit_gets_the_numbers_and_the_command(capsys):
    seven_billion = state_bytes(Config(), 28 * GB, 28 * GB, has_own_optimizer=False)
    check_fit(seven_billion, 141 * GB, ["recipe=big"])
    assert not capsys.readouterr().out
    check_fit(seven_billion, 80 * GB, ["recipe=big", "strategy=ddp"])
    cure = "2 GPUs or more: torchrun --nproc-per-node=gpu -m trainer recipe=big strategy=fsdp"
    assert f"need 112.0 GB on each GPU, which has 80.0 GB. Shard them over {cure}" in capsys.readouterr().out
    with pytest.raises(UserError, match="over 5 GPUs"):
        check_fit(seven_billion, 24 * GB, [])


@pytest.mark.parametrize(
    ("weights_gb", "over", "nodes", "expected"),
    [(28, "auto", [8] * 16, 8), (280, "auto", [8] * 16, 16), (280, "node", [8] * 16, 8), (1, "auto", [2, 2, 1], 3)],
)
def test_weights_are_sharded_within_a_node_if_they_fit_there(weights_gb, over, nodes, expected):
    config = Config(speed=SpeedConfig(shard_over=over))
    assert shard_ranks(config, state_bytes(config, weights_gb * GB, weights_gb * GB, False), 80 * GB, nodes) == expected
