"""Ranks that would train different things are stopped, and those that only differ harmlessly aren't."""

import collections
import os
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.reference import SGD
from tests.running import train
from trainer import Recipe, UserError
from trainer.data.fingerprints import fingerprint, probe_samples
from trainer.data.streams import Opening, check_openings
from trainer.distributed.agreement import compare_config
from trainer.recipe_hooks import calls_itself, has_hook

HEAD = """
import os, pathlib, time, torch, toy
rank = lambda: int(os.environ["RANK"])
class Mine(toy.Toy):  # a Recipe
"""
DISAGREEMENTS = {
    "speed.precision is fp32 on rank 0 and bf16 on rank 1": """
    def __init__(self):
        object.__setattr__(self.config.speed, "precision", ["fp32", "bf16"][rank()])
""",
    "classes is ['a', 'b'] on rank 0 and ['b', 'a'] on rank 1": """
    def metadata(self):
        return {"classes": sorted("ab", reverse=rank())}
""",
    "The training set has other samples on rank 1": """
    def dataset(self, split):
        return toy.Noisy(toy.rows(60, rank()), 0)
""",
    "0.bias differs between rank 0 and rank 1": """
    def loss(self, model, batch):
        model[0].bias.data += 0.01 * rank()
        return super().loss(model, batch)
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("message", DISAGREEMENTS)
def test_a_disagreement_is_named(message):
    Path("mine.py").write_text(HEAD + DISAGREEMENTS[message])
    assert message in train(f"{SGD} recipe=mine train.max_steps=3", ranks=2, check=False).error()


@pytest.mark.slow
def test_one_rank_prepares_first_and_a_constant_loss_and_unseeded_noise_do_no_harm():
    Path("mine.py").write_text(f"""{HEAD}
    def prepare(self):
        time.sleep(0.5)
        pathlib.Path("download").mkdir()
    def dataset(self, split):
        assert os.path.isdir("download")
        return Unseeded(toy.rows(60, 1), 0)
    def loss(self, model, batch):
        self.calls = getattr(self, "calls", 0) + 1
        is_empty = rank() == 1 and self.calls in (1, 3)
        return 2 * torch.zeros((), requires_grad=True) if is_empty else super().loss(model, batch)
class Unseeded(toy.Noisy):
    def __getitem__(self, index):
        self.noise = os.urandom(1)[0] / 1000
        return super().__getitem__(index)
""")
    assert train(f"{SGD} recipe=mine train.max_steps=4", ranks=2).summary["steps"] == 4


def test_a_users_own_key_may_differ_even_if_it_begins_like_a_shared_one(capsys):
    def compare(**on_rank_1):
        ranks = SimpleNamespace(gather=lambda own: [own, {key: on_rank_1.get(key, own[key]) for key in own}])
        compare_config({"seed": 0, "seed_offset": 0}, ranks)

    compare(seed_offset=1)
    assert "WARNING: the ranks have different settings: seed_offset is 0 on rank 0" in capsys.readouterr().out
    with pytest.raises(UserError, match="seed is 0 on rank 0 and 1 on rank 1"):
        compare(seed=1)


def test_probing_leaves_the_data_set_as_it_was():
    class Lazy:
        opened_by = None

        def __len__(self):
            return 3

        def __getitem__(self, index):
            self.opened_by = os.getpid()
            return index, random.SystemRandom().random()

    samples, unseeded = probe_samples(dataset := Lazy())
    assert len(samples) == 3 and unseeded == {1} and dataset.opened_by is None


def test_a_helper_or_option_with_a_hooks_name_isnt_a_hook():
    class Own(Recipe):
        loss_items = 3

        def prepare(self):
            return []

        def dataset(self, split):
            return self.prepare()

    class Hooked(Recipe):
        def prepare(self):
            super().prepare()

    assert not has_hook(Own(), "loss_items", "batch") and calls_itself(Own(), "prepare")
    assert has_hook(Hooked(), "prepare") and not calls_itself(Hooked(), "prepare")


@pytest.mark.slow
def test_parameters_outside_the_model_are_refused():
    Path("mine.py").write_text(f"""{HEAD}
    def optimizer(self, model):
        return torch.optim.SGD([*model.parameters(), torch.nn.Parameter(torch.ones(3))])
""")
    assert "1 parameter(s) that aren't the model's" in train(f"{SGD} recipe=mine", check=False).error()


def test_streams_must_be_what_data_stream_says():
    def opening(labels, noise=0.0):
        return Opening([fingerprint((torch.tensor([label + noise]), label, "constant")) for label in labels])

    check_openings([opening([0, 1, 2]), opening([0, 1, 2], noise=0.3)], "auto")
    for other in ([3, 4, 5], [2, 0, 1]):
        with pytest.raises(UserError, match="start with different samples"):
            check_openings([opening([0, 1, 2]), opening(other)], "auto")
    with pytest.raises(UserError, match="several ranks the same samples"):
        check_openings([opening([0, 1, 2])] * 2, "sharded")


@pytest.mark.slow
def test_a_sharded_stream_gives_each_sample_once_with_several_workers_and_across_a_resume():
    Path("mine.py").write_text(f"""{HEAD}
    def dataset(self, split):
        return Shards(80 if split == "train" else 21)
class Shards(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = list(zip(*toy.rows(count, 1)))
    def __iter__(self):
        return iter(self.rows[2 * rank() + torch.utils.data.get_worker_info().id :: 4])
""")
    job = f"{SGD} recipe=mine recipe.record=true data.stream=sharded data.workers=2"
    train(f"{job} train.max_steps=3", ranks=2)
    run = train(f"{job} train.epochs=2", ranks=2)
    seen = [int(word) for rank in (0, 1) for word in Path(f"run-seen{rank}").read_text().split() if word.isdigit()]
    assert collections.Counter(seen) == dict.fromkeys(range(80), 2) and run.summary["metrics"]["number"] == 10
