"""The peak that is predicted for a rank under FSDP is the one that the allocator then counts."""

import copy
import gc
from itertools import accumulate
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.profiler import profile

from tests.running import train
from trainer import Recipe
from trainer.config.schema import Config, OptimConfig, SpeedConfig
from trainer.distributed.rehearsal import join_rehearsal
from trainer.distributed.sharding import Sharding
from trainer.speedups.recomputation import recompute
from trainer.step.blocks import find_blocks
from trainer.step.objective import Objective
from trainer.training.memory_forecast import predict_peak

CPU = torch.device("cpu")


class Stack(Recipe):
    def dataset(self, split):
        return None

    def model(self):
        blocks = [nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4)]
        return nn.Sequential(nn.Embedding(501, 64), *blocks, nn.Linear(64, 501))

    def loss(self, model, batch):
        return nn.functional.cross_entropy(model(batch).float(), batch)


class WithOwnOptimizer(Stack):
    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), amsgrad=True)


def allocated_peak(recipe, model, precision, batch, ranks, parts):
    """Of two real steps as rank 0. The profiler counts only what is allocated after it starts."""
    gc.collect()  # What an earlier test left would be subtracted when it is freed.
    with join_rehearsal(ranks) as group, profile(profile_memory=True) as profiler:
        (root,) = Sharding([model], "auto", ranks, group, CPU).roots
        if recipe.config.speed.activation_checkpointing is True:
            recompute(model, find_blocks(model))
        optimizer = recipe.optimizer(model)
        objective = Objective(model, recipe.loss, CPU, precision)
        for _ in range(2):
            optimizer.zero_grad()
            for _ in range(parts):
                root(lambda: objective(lambda: batch))["loss"].backward()
            optimizer.step()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "ranks", "tokens", "parts", "recomputes"),
    [(Stack, 8, 256, 1, False), (Stack, 8, 8, 2, False), (WithOwnOptimizer, 2, 256, 1, True)],
)
def test_the_prediction_is_what_the_allocator_counts(kind, ranks, tokens, parts, recomputes):
    config = Config(optim=OptimConfig(name="adamw"), speed=SpeedConfig(activation_checkpointing=recomputes))
    recipe = kind.from_config(config)
    model = recipe.model()
    batch = torch.randint(501, (tokens,))
    predicted = predict_peak(recipe, copy.deepcopy(model), "fp32", batch, ranks, parts > 1)
    assert sum(predicted) == pytest.approx(allocated_peak(recipe, model, "fp32", batch, ranks, parts), rel=0.05)


@pytest.mark.slow
def test_a_loss_that_needs_values_has_no_prediction_and_is_left_as_it_was():
    reads = """
class Reads(Layered):
    seen = []
    def loss(self, model, batch):
        self.seen.append(model.head.bias.sum())
        return super().loss(model, batch) + sum(map(float, self.seen[:1]))
"""
    Path("reads.py").write_text(Path("layered.py").read_text() + reads)
    run = train("recipe=reads strategy=fsdp train.batch_size=16 trial.seconds=0.3 trial.rehearse=8")
    assert "can't be predicted" in run.output and "Traceback" not in run.output
    assert run.summary["predicted_peak_gb"] is None and run.summary["measured_steps"] >= 4
