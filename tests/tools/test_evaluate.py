import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from tests.running import command, train
from trainer.recipes.table_encoding import Encoding
from trainer.recipes.tabular import Mlp
from trainer.recipes.volume3d import VolumeNet
from trainer.tools.portable_config import portable_config

pytestmark = pytest.mark.slow

TABULAR = "recipe=tabular recipe.target=y recipe.width=8 train.batch_size=16"
VOLUMES = "recipe=volume3d recipe.width=2 train.batch_size=4 train.epochs=1 data.workers=0"


def evaluate(*overrides):
    return json.loads(command(["evaluate", "run", *overrides, "--json"]).output.splitlines()[-1])


def refusal(*overrides):
    return command(["evaluate", "run", *overrides], check=False).error()


def test_all_of_another_table_is_scored_with_the_stored_encoding():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=80), "b": rng.normal(size=80), "member": rng.random(80) < 0.5})
    frame = frame.assign(when=pd.date_range("2020-01-01", periods=80), y=frame.a - 2 * frame.b, id=0)
    frame[:60].to_parquet("train.parquet")
    other = frame[60:].assign(b=np.nan, extra="?").drop(columns="id")
    other.iloc[:, ::-1].to_csv("other.csv", index=False)
    run = train(f"{TABULAR} data.path=train.parquet recipe.ignore=[id] train.epochs=2")
    checkpoint = run.checkpoint("best")
    encoding = Encoding(**checkpoint["metadata"]["encoding"])
    model = Mlp(encoding, 8, 2, 1)
    model.load_state_dict(checkpoint["model"])
    mean, spread = checkpoint["metadata"]["target_scaling"]
    errors = model(*encoding(other)).detach().numpy()[:, 0] * spread + mean - other.y

    metrics = evaluate("data.path=other.csv")
    assert metrics["mae"] == pytest.approx(errors.abs().mean(), rel=1e-5)
    assert metrics["r2"] == pytest.approx(1 - (errors**2).mean() / other.y.var(ddof=0), abs=1e-5)
    assert evaluate("seed=1", "data.path=./train.parquet") == pytest.approx(checkpoint["metrics"])
    assert "some that the run trained on" in refusal("recipe.val_share=0.5")

    del checkpoint["metadata"]["encoding"]["origins"]  # as the first release stored it
    torch.save(checkpoint, "run/checkpoints/best.pt")
    assert evaluate("data.path=other.csv") == pytest.approx(metrics)
    assert evaluate() == pytest.approx(checkpoint["metrics"])


def test_a_run_finds_its_relative_data_from_another_folder(monkeypatch):
    pd.DataFrame({"a": np.arange(60.0), "y": np.arange(60.0) / 7}).to_csv("table.csv", index=False)
    expected = train(f"{TABULAR} data.path=table.csv train.epochs=1").checkpoint("best")["metrics"]
    table = Path("table.csv").resolve()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    pd.read_csv(table).assign(y=1.5).to_csv("table.csv", index=False)  # It only has the same name.
    for overrides in ([], [f"data.path={table}"]):  # Taken for new data, its training rows would be scored too.
        output = command(["evaluate", "../run", *overrides, "--json"]).output
        assert json.loads(output.splitlines()[-1]) == pytest.approx(expected)


def test_a_recipes_own_relative_paths_start_in_the_runs_folder_too(monkeypatch):
    rng = np.random.default_rng(0)
    np.save("volumes.npy", rng.random((20, 1, 4, 4, 4), np.float32))
    np.save("sizes.npy", rng.random((20, 1), np.float32))
    expected = train(f"{VOLUMES} data.path=volumes.npy recipe.targets=sizes.npy").checkpoint("best")["metrics"]
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    np.save("sizes.npy", rng.random((20, 1), np.float32))  # It only has the same name.
    output = command(["evaluate", "../run", "--json"]).output
    assert json.loads(output.splitlines()[-1]) == pytest.approx(expected)


def test_only_options_that_name_a_path_are_taken_for_one():
    folder = Path("started").resolve()
    for name in ("val.txt", "price", "first.pt"):
        (folder / name).mkdir(parents=True)
    recipe = {"val_path": "val.txt", "target": "price", "cache_dir": "gone", "by_file": True, "label_file": None}
    recipe |= {"weights": "first.pt"}
    config = {"data": {"path": None}, "speed": {"channels_last": "auto"}, "recipe": recipe}
    portable = portable_config({"config": config, "working_folder": str(folder)}, overridden=())
    assert portable["recipe"] == recipe | {"val_path": str(folder / "val.txt"), "weights": str(folder / "first.pt")}


@pytest.mark.parametrize("path", ["part-08.tar", "part-*.tar", "part-{08..09}.tar"])
def test_a_glob_or_a_range_starts_in_the_runs_folder_too(path):
    folder = Path("started").resolve()
    folder.mkdir()
    (folder / "part-08.tar").touch()
    config = {"data": {"path": path}, "speed": {"channels_last": "auto"}, "recipe": {}}
    portable = portable_config({"config": config, "working_folder": str(folder)}, overridden=())
    assert portable["data"]["path"] == str(folder / path)


def test_another_table_may_lack_classes_but_not_add_any():
    Path("train.csv").write_text("x,y\n" + "0,1\n1,X\n2,None\n" * 20)
    Path("ones.csv").write_text("x,y\n0,1\n")
    Path("twos.csv").write_text("x,y\n0,2\n")
    train(f"{TABULAR} data.path=train.csv train.epochs=10 optim.lr=0.05")
    assert evaluate("data.path=ones.csv")["accuracy"] == 1
    assert "the class '2', which the training set lacks" in refusal("data.path=twos.csv")


def test_all_of_other_volumes_are_scored_against_their_own_targets():
    rng = np.random.default_rng(0)
    for name in ("first", "other"):
        volumes, targets = rng.random((20, 1, 4, 4, 4), np.float32), rng.random((20, 1), np.float32)
        Path(name).mkdir()
        np.save(f"{name}/volumes.npy", volumes)
        np.save(f"{name}/targets.npy", targets)
    checkpoint = train(f"{VOLUMES} data.path=first recipe.targets=first/targets.npy").checkpoint("best")
    model = VolumeNet(1, 2, torch.zeros(1, 1)).eval()
    model.load_state_dict(checkpoint["model"])
    errors = model(torch.from_numpy(volumes)).detach().numpy() - targets
    assert evaluate("data.path=other")["mae"] == pytest.approx(abs(errors).mean(), rel=1e-5)
    assert evaluate("seed=1") == pytest.approx(checkpoint["metrics"])


def write_idx(prefix, labels):
    Path(prefix).parent.mkdir(exist_ok=True)
    header = struct.pack(">4I", 0x803, len(labels), 12, 12)
    Path(f"{prefix}-images-idx3-ubyte").write_bytes(header + bytes(144 * len(labels)))
    Path(f"{prefix}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, len(labels)) + bytes(labels))


def test_lenet_scores_a_folder_with_only_a_test_set():
    write_idx("first/train", [0, 0, 0, 1, 2] * 4)
    write_idx("other/t10k", [0, 0, 0, 1])
    train("recipe=lenet data.path=first train.batch_size=20 train.epochs=10 optim.lr=0.02")
    shutil.rmtree("first")
    assert evaluate("data.path=other")["accuracy"] == 0.75
