from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode, flop_registry

from tests.reference import SGD, plain_loop
from tests.running import assert_same_weights, train
from trainer import Monitor
from trainer.monitor.measure.flop_counter import FlopCounter
from trainer.monitor.measure.flop_formulas import count_flops

aten = torch.ops.aten
COMPILED = """
import torch, toy
def backend(graph, inputs):
    def run(*arguments):
        print("ran compiled")
        return graph(*arguments)
    return run
class Compiled(toy.Toy):  # a Recipe
    def model(self):
        model = super().model()
        model[2].forward = torch.compile(lambda x: x.tanh(), backend=backend, fullgraph=True)
        return model
"""
FLEX = """
import torch, toy
from torch.nn.attention.flex_attention import flex_attention
class Flex(toy.Toy):  # a Recipe
    def loss(self, model, batch):
        return super().loss(model, batch) + flex_attention(*torch.zeros(3, 1, 1, 4, 16)).sum()
"""


def test_flops_agree_with_torchs_counter_and_grouped_convolutions_arent_overcounted():
    def count(counter, model):
        with counter:
            model(torch.randn(2, 8, 6, 6, requires_grad=True)).sum().backward()
        return counter

    dense = nn.Sequential(nn.Conv2d(8, 4, 3), nn.ConvTranspose2d(4, 2, 3), nn.Linear(6, 5))
    assert count(FlopCounter(), dense).flops == {
        "float32": count(FlopCounterMode(display=False), dense).get_total_flops()
    }
    assert count(FlopCounter(), nn.Conv2d(8, 8, 3, groups=8)).flops.total() == 3 * 2 * (2 * 8 * 4 * 4) * 9


def test_recomputation_is_timed_apart_and_adds_no_flops():
    class Recomputing(nn.Sequential):
        def forward(self, batch):
            return checkpoint(super().forward, batch, use_reentrant=False)

    torch.compiler.reset()  # A process that has compiled counts no FLOPs.
    records = []
    for kind in (nn.Sequential, Recomputing):
        model = kind(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters())
        with Monitor(model, optimizer, run_dir=kind.__name__) as monitor:
            for batch in monitor.watch(torch.randn(8, 4, 8)):
                model(batch).sum().backward()
                optimizer.step()
        records.append(monitor.run.ranks[0])
    kept, recomputed = records
    assert recomputed.tally.share("recompute") > 0 == kept.tally.share("recompute")
    assert recomputed.facts.flops_per_sample == kept.facts.flops_per_sample == {"float32": 5 * 2 * 8 * 8}


@pytest.mark.parametrize("bias", [True, False])
def test_a_fused_lstm_counts_like_its_matrix_products(bias):
    layers = nn.LSTM(8, 16, num_layers=2, bidirectional=True, bias=bias)
    forward = 2 * (10 * 4) * 2 * (4 * 16) * ((8 + 16) + (32 + 16))
    with FlopCounter() as counter:
        layers(torch.randn(10, 4, 8, requires_grad=True))[0].sum().backward()
    assert counter.flops.total() == 3 * forward
    packed = [torch.empty(40, 8), list(layers.parameters())]
    assert count_flops(aten._cudnn_rnn, packed, {}, None) == forward
    assert count_flops(aten._cudnn_rnn_backward, packed, {}, None) == 2 * forward


@pytest.mark.gpu
def test_cudnns_lstm_is_counted_and_grouped_query_attention_is_never_miscounted():
    layers = nn.LSTM(8, 16, num_layers=2, bidirectional=True).cuda()
    with FlopCounter() as counter:
        layers(torch.randn(10, 4, 8, device="cuda", requires_grad=True))[0].sum().backward()
    assert counter.flops.total() == 3 * 2 * (10 * 4) * 2 * (4 * 16) * ((8 + 16) + (32 + 16))
    query, shared = (torch.randn(2, heads, 32, 64, device="cuda", dtype=torch.bfloat16) for heads in (4, 2))
    with FlopCounter() as counter:
        scaled_dot_product_attention(query, shared, shared, enable_gqa=True)
    assert counter.flops.total() == 2 * 2 * (2 * 4) * 32 * 32 * 64


def test_attention_is_counted_on_the_cpu_and_a_sparse_matrixs_zeros_arent():
    with FlopCounter() as counter:
        scaled_dot_product_attention(*torch.randn(3, 2, 4, 32, 16))
        torch.eye(100).to_sparse() @ torch.ones(100, 8)
    assert counter.flops.total() == 2 * 2 * (2 * 4) * 32 * 32 * 16 and not counter.missed_some


def test_heads_that_share_keys_count_as_much_as_those_that_dont():
    counts = []
    for heads in (4, 2):
        query = torch.randn(2, 4, 32, 16, requires_grad=True)
        keys_and_values = torch.randn(2, 2, heads, 32, 16, requires_grad=True)
        with FlopCounter() as counter:
            scaled_dot_product_attention(query, *keys_and_values, enable_gqa=True).sum().backward()
        counts.append(counter.flops.total())
    assert counts[1] == pytest.approx(counts[0], rel=0.2)  # An older torch has other kernels for them.
    assert not counter.missed_some


def test_a_formula_that_refuses_a_shape_spoils_the_count_and_not_the_step(monkeypatch):
    monkeypatch.setitem(flop_registry, aten.mm, lambda *_, **__: 1 / 0)
    with FlopCounter() as counter:
        product = torch.ones(2, 3) @ torch.ones(3, 1)
    assert product.tolist() == [[3], [3]] and counter.missed_some


def test_a_function_that_is_first_compiled_in_the_counted_step_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *arguments: runs.append(1) or graph(*arguments)

    with FlopCounter():
        compiled = torch.compile(lambda x: x.tanh() + 1, backend=backend)
        compiled(torch.ones(2))
    compiled(torch.ones(2))
    torch.compiler.reset()  # Later tests in this process count FLOPs only if nothing is compiled.
    assert len(runs) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("source", "compiled_steps"), [(COMPILED, 4), (FLEX, 0)], ids=["compile", "flex_attention"])
def test_a_recipe_that_compiles_by_itself_runs_as_written_and_gets_no_flop_rate(source, compiled_steps):
    Path("mine.py").write_text(source)
    run = train(f"{SGD} recipe=mine recipe.val_samples=0 train.max_steps=4")
    assert_same_weights(run.checkpoint()["model"], plain_loop(4)[0])
    assert run.output.count("ran compiled") == compiled_steps and "FLOP/s" not in run.output
