import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.tools.test_evaluate import write_idx
from trainer import UserError, messages
from trainer.config import compose
from trainer.recipes.idx_files import read_split
from trainer.recipes.volume_files import UnlabelledVolumes

VOLUME = np.ones((2, 2, 2), np.float32)


def build(settings):
    messages.notices.clear()
    config, recipe = compose.load(settings.split())
    return recipe.from_config(config)


def pairs(dataset):
    return [(volume.mean().item(), target.item()) for volume, target in dataset]


@pytest.mark.parametrize(("order", "key"), [("natural", int), ("text", str)])
def test_listed_targets_go_with_their_files(order, key):
    Path("v").mkdir()
    for number in range(12):
        np.save(f"v/scan{number}.npy", VOLUME * number)
    np.save("v/targets.npy", sorted(range(12), key=key))
    recipe = build(f"recipe=volume3d data.path=v recipe.file_order={order}")
    assert sorted(pairs(recipe.volumes)) == [(number, number) for number in range(12)]


def test_files_with_their_own_targets_keep_the_order_that_stored_runs_were_split_by():
    Path("v").mkdir()
    for number in (1, 2, 10):
        np.savez(f"v/{number}.npz", volume=VOLUME, target=number)
    assert build("recipe=volume3d data.path=v").values.flatten().tolist() == [1, 10, 2]


@pytest.mark.parametrize("layout", ["npz each", "npy pair", "one npz", "one list"])
def test_volumes_in_train_and_val_keep_their_split(layout):
    for split, numbers in {"train": [0, 1, 2], "val": [3]}.items():
        folder = Path("v", split)
        folder.mkdir(parents=True)
        volumes = [VOLUME * number for number in numbers]
        if layout == "npy pair":
            np.save(folder / "volumes.npy", volumes)
            np.save(folder / "targets.npy", numbers)
        elif layout == "one npz":
            folder.rmdir()
            np.savez(folder, x=volumes, y=numbers)
        elif layout == "one list":
            np.save("v/targets.npy", range(4))
            for number in numbers:
                np.save(folder / f"{number}.npy", VOLUME * number)
        else:
            for number in numbers:
                np.savez(folder / f"{number}.npz", volume=VOLUME * number, target=number)
    recipe = build("recipe=volume3d data.path=v")
    assert pairs(recipe.dataset("train")) == [(0, 0), (1, 1), (2, 2)] and pairs(recipe.dataset("val")) == [(3, 3)]


@pytest.mark.parametrize(("volumes", "targets"), [((0, 2, 2, 2), (0,)), ((3, 0, 2, 2), (3,)), ((3, 2, 2, 2), (3, 0))])
def test_an_empty_array_is_refused(volumes, targets):
    np.savez("v.npz", x=np.zeros(volumes), y=np.zeros(targets))
    with pytest.raises(UserError, match="holds an empty array"):
        build("recipe=volume3d data.path=v.npz")


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
@pytest.mark.parametrize("name", ["volumes.npy", "volumes.npz", "2.npy"])
def test_a_truncated_array_is_refused_at_the_start(name, kept):
    Path("v").mkdir()
    np.save("v/targets.npy", range(3))
    if name == "2.npy":
        for number in range(3):
            np.save(f"v/{number}.npy", VOLUME)
    elif name == "volumes.npy":
        np.save("v/volumes.npy", [VOLUME] * 3)
    else:
        np.savez_compressed("v/volumes.npz", x=[VOLUME] * 3, y=range(3))
    file = Path("v", name)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"Can't read {file}"):
        build("recipe=volume3d data.path=v")


def test_a_file_that_is_rewritten_during_the_run_changes_nothing():
    np.save("volumes.npy", [VOLUME] * 3)
    np.save("targets.npy", range(3))
    recipe = build("recipe=volume3d data.path=volumes.npy")
    Path("volumes.npy").write_bytes(b"")
    assert pairs(recipe.volumes) == [(1, 0), (1, 1), (1, 2)]


@pytest.mark.parametrize(
    ("arrays", "note"),
    [({"scan": VOLUME[..., None]}, "2 flat volumes"), ({"volume": VOLUME, "volume2": VOLUME}, "Only volume.npy")],
)
def test_volumes_to_predict_that_may_be_misread_get_a_note(arrays, note):
    messages.notices.clear()
    for name, array in arrays.items():
        np.save(name, array)
    UnlabelledVolumes(Path(), 1, torch.zeros(1))
    assert note in messages.notices[0]


def test_copies_of_an_idx_file_count_as_one_and_other_sets_dont():
    write_idx("idx/train", [0, 2])
    shutil.copytree("idx", "idx/copy")
    assert read_split(Path("idx"), "train")[1].tolist() == [0, 2]
    write_idx("idx/other/train", [1, 2])
    with pytest.raises(UserError, match="could be meant"):
        read_split(Path("idx"), "train")


def test_lenet_prints_its_classes(capsys):
    write_idx("idx/train", [0, 2, 2])
    assert len(build("recipe=lenet data.path=idx").dataset("train")) == 3
    assert "2 classes: 0 (1), 2 (2)." in capsys.readouterr().out


@pytest.mark.parametrize(("labels", "message"), [([], "hold no images"), ([3, 3], r"only one class, 3 \(2\)")])
def test_lenet_refuses_files_with_nothing_to_learn(labels, message):
    write_idx("idx/train", labels)
    with pytest.raises(UserError, match=message):
        build("recipe=lenet data.path=idx").dataset("train")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "option"),
    [
        ("tabular", "width=-1"),
        ("tabular", "depth=-1"),
        ("tabular", "width=100000000"),
        ("volume3d", "width=0"),
        ("volume3d", "width=1000000"),
        ("volume3d", "val_share=0.99"),
        ("dcgan", "width=-1"),
        ("dcgan", "width=1000000"),
        ("dcgan", f"noise={10**30}"),
    ],
)
def test_a_nonsense_option_is_named(recipe, option):
    Path("tabular").write_text("x,y\n1,2.5\n2,4\n")
    np.savez("volume3d.npz", x=[VOLUME] * 3, y=range(3))
    data = {"tabular": "data.path=tabular recipe.target=y", "volume3d": "data.path=volume3d.npz", "dcgan": ""}
    with pytest.raises(UserError, match=f"recipe.{option.partition('=')[0]}"):
        build(f"recipe={recipe} {data[recipe]} recipe.{option}").model()
