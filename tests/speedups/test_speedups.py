from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.reference import SGD, plain_loop
from tests.running import assert_same_weights, train, train_on_two_nodes
from trainer.speedups.stem import folded_forward, is_stem

BACKEND = """
import functools, torch
from toy import Toy  # a Recipe
def backend(graph, inputs, **options):
    {body}
torch.compile = functools.partial(torch.compile, backend=backend)
"""
UNSAFE = """
import ctypes, itertools, os, torch, toy
RAMP, LIBC = itertools.count().__next__, ctypes.CDLL(None)
LIBC.srand(0)
class Unsafe(toy.Toy):  # a Recipe
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        {line}
        return loss
"""


@pytest.mark.slow
def test_a_compiled_model_keeps_its_results_and_its_state_dict():
    Path("traced.py").write_text(BACKEND.format(body="print('traced'); return graph"))
    run = train(f"{SGD} recipe=traced train.max_steps=8 speed.compile=true")
    assert run.output.count("traced\n") == 1
    assert_same_weights(run.checkpoint()["model"], plain_loop(8)[0])


@pytest.mark.slow
def test_a_compiled_model_folds_its_stem_and_keeps_its_random_numbers():
    body = "print(options, [tuple(n.args[1].meta['example_value'].shape) for n in graph.graph.nodes if 'conv2d' in str(n.target)]); return graph"  # noqa: E501
    Path("stem.py").write_text(
        BACKEND.format(body=body)
        + """
from torch import nn
class Stem(Toy):
    def model(self):
        image = [nn.Linear(6, 243), nn.Dropout(0.1), nn.Unflatten(1, (3, 9, 9))]
        return nn.Sequential(*image, nn.Conv2d(3, 2, 7, 2), nn.AvgPool2d(2), nn.Flatten())
"""
    )
    job = f"{SGD} recipe=stem train.max_steps=8"
    folded, plain = train(f"{job} speed.compile=true speed.fold_stem=true"), train(job, folder="plain")
    assert "{'options': {'fallback_random': True}} [(2, 64, 4, 1)]" in folded.output
    assert_same_weights(folded.checkpoint()["model"], plain.checkpoint()["model"])


@given(st.integers(1, 4), st.integers(7, 20), st.integers(7, 20), st.integers(0, 4), st.integers(0, 4), st.booleans())
def test_a_folded_stem_gives_the_convolution_and_its_gradients(channels, height, width, top, left, bias):
    conv = torch.nn.Conv2d(channels, 5, 7, 2, (top, left), bias=bias).double()
    images = torch.randn(2, channels, height, width, dtype=torch.float64, requires_grad=True)
    assert is_stem(conv)
    found, expected = (
        (out, *torch.autograd.grad(out.sin().sum(), [images, *conv.parameters()]))
        for out in (folded_forward(conv, images), conv(images))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.slow
def test_a_failed_compile_falls_back_to_eager():
    Path("broken.py").write_text(BACKEND.format(body="raise OSError('no compiler')"))
    run = train(f"{SGD} recipe=broken train.max_steps=8 speed.compile=true strategy=ddp")
    assert run.summary["settings"]["compile"]["value"] is False and "the run is eager" in run.output
    assert_same_weights(run.checkpoint()["model"], plain_loop(8)[0])


@pytest.mark.slow
def test_a_compile_that_fails_with_rewrites_is_tried_without_them():
    breaking = "from trainer.speedups.rewrites import backend as ours\nours.rewrite = None\n"
    Path("traced.py").write_text(BACKEND.format(body="print('traced'); return graph") + breaking)
    run = train(f"{SGD} recipe=traced train.max_steps=8 speed.compile=true speed.rewrites=[gelu]")
    settings = run.summary["settings"]
    assert (settings["compile"]["value"], settings["rewrites"]["value"]) == (True, False)
    assert run.output.count("traced\n") == 1
    assert_same_weights(run.checkpoint()["model"], plain_loop(8)[0])


@pytest.mark.slow
@pytest.mark.gpu
def test_channels_last_and_cudnn_benchmark_switch_themselves_off():
    settings = train("recipe=convs recipe.ragged=true train.batch_size=8 optim.name=sgd data.workers=1").summary[
        "settings"
    ]
    assert [settings[name]["value"] for name in ("channels_last", "cudnn_benchmark", "cuda_graph")] == [False] * 3
    assert ".view()" in settings["channels_last"]["reason"] and "keep changing" in settings["cudnn_benchmark"]["reason"]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("how", ["speed.cuda_graph=false", "strategy=ddp", "speed.precision=fp16"])
def test_the_loop_never_waits_for_the_gpu(how):
    run = train(f"recipe=toy train.batch_size=20 train.max_steps=60 train.clip_norm=1 data.workers=1 {how}")
    assert run.summary["ranks"][0]["syncs"] == []


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "how",
    [
        "optim.name=sgd",
        "optim.name=adamw optim.lr=0.01",
        "train.accumulate=2 train.ema_decay=0.9",
        "strategy=ddp speed.cuda_graph=true",
    ],
)
def test_a_graph_gives_the_eager_weights(how):
    settings = f"{SGD} recipe.tensors=true recipe.dropout=0.2 recipe.samples=400 train.max_steps=200"
    settings += f" optim.schedule=cosine train.clip_norm=0.5 {how}"
    graph, eager = train(settings), train(f"{settings} speed.cuda_graph=false", folder="eager")
    assert graph.summary["settings"]["cuda_graph"]["value"] is True, graph.output
    assert graph.summary["ranks"][0]["phases"]["graph"] > 0
    assert_same_weights(graph.checkpoint()["model"], eager.checkpoint()["model"])
    assert_same_weights(graph.checkpoint().get("ema", {}), eager.checkpoint().get("ema", {}))


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("spoilt", ["", "os.environ['RANK'] == '1' and torch.cuda.current_stream().query()"])
def test_two_nccl_ranks_replay_graphs_also_if_one_of_them_fails_to_capture(spoilt):
    Path("unsafe.py").write_text(UNSAFE.format(line=spoilt))
    run = train_on_two_nodes(f"{SGD} recipe=unsafe recipe.tensors=true train.max_steps=40 speed.cuda_graph=true")
    assert_same_weights(run.checkpoint()["model"], plain_loop(40)[0])
    assert ["graph" in rank["phases"] for rank in run.summary["ranks"]] == [True, not spoilt], run.output
    assert run.summary["ranks"][0]["time"]["communication"] > 0


@pytest.mark.slow
@pytest.mark.gpu
def test_two_nccl_ranks_stay_right_when_the_graph_of_one_fails_its_check():
    Path("unsafe.py").write_text(UNSAFE.format(line="loss = loss + (os.environ['RANK'] == '1') * LIBC.rand() % 100"))
    run = train_on_two_nodes(f"{SGD} recipe=unsafe recipe.tensors=true train.max_steps=40 speed.cuda_graph=true")
    assert_same_weights(run.checkpoint()["model"], plain_loop(40)[0])
    assert run.summary["settings"]["cuda_graph"]["value"] is True and "rank 1: replayed steps differ" in run.output


@pytest.mark.slow
@pytest.mark.gpu
def test_a_graph_works_with_loss_items_and_its_checks_leave_no_trace_in_the_recipe():
    Path("counting.py").write_text("""
import torch, toy
class Counting(toy.Toy):  # a Recipe
    calls = torch.zeros((), device="cuda")
    def loss_items(self, batch):
        return (batch[2] % 3 > 0).sum() + 1
    def loss(self, model, batch):
        self.calls += model.training
        batch[0].mul_(2)
        return super().loss(model, batch) / self.calls
""")
    settings = f"{SGD} recipe=counting recipe.tensors=true recipe.batchnorm=true train.max_steps=60"
    graph, eager = train(f"{settings} speed.cuda_graph=true"), train(f"{settings} speed.cuda_graph=false", folder="e")
    assert graph.summary["settings"]["cuda_graph"]["value"] is True, graph.output
    assert_same_weights(graph.checkpoint()["model"], eager.checkpoint()["model"])


@pytest.mark.slow
def test_the_stages_lead_from_ddp_to_checked_replays_and_give_the_plain_loops_weights():
    run = train(f"{SGD} recipe=cpu_graphs train.max_steps=16 train.accumulate=2 speed.cuda_graph=true", ranks=2)
    assert run.summary["settings"]["cuda_graph"]["value"] is True
    assert run.output.count("replayed by OneExchange") == 2 * 8  # after 1 + 2 + 3 + 2 steps, on each rank
    assert_same_weights(run.checkpoint()["model"], plain_loop(16)[0])


@pytest.mark.slow
def test_a_graph_that_fails_its_check_leaves_the_eager_weights():
    job = f"{SGD} recipe=cpu_graphs recipe.hidden_state=true recipe.val_samples=0 train.max_steps=16"
    run = train(f"{job} speed.cuda_graph=true", ranks=2)
    assert "replayed steps differ" in run.summary["settings"]["cuda_graph"]["reason"]
    assert_same_weights(run.checkpoint()["model"], train(job, ranks=2, folder="eager").checkpoint()["model"])


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("loss.item()", "waits for the GPU at"),
        ("self.calls = getattr(self, 'calls', 0) + 1", "recipe.calls changes"),
        ("torch.cuda.current_stream().query()", "capture failed"),
        ("loss = loss * min(1, RAMP() / 30)", "RAMP changes"),
        ("loss = loss * (1 + LIBC.rand() % 100 / 100)", "replayed steps differ"),
    ],
)
def test_an_unsafe_step_runs_eagerly_and_says_why(line, reason):
    Path("unsafe.py").write_text(UNSAFE.format(line=line))
    settings = f"{SGD} recipe.tensors=true recipe.dropout=0.2 train.max_steps=60"
    settings += " recipe=unsafe recipe.val_samples=0"
    run = train(f"{settings} speed.cuda_graph=true")
    assert run.summary["settings"]["cuda_graph"]["value"] is False and reason in run.output, run.output
    eager = train(f"{settings} speed.cuda_graph=false", folder="eager")
    assert_same_weights(run.checkpoint()["model"], eager.checkpoint()["model"])
