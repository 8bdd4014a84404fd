import csv
import shutil
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torchvision

from tests.folders import FIXTURES
from tests.pictures import class_tree, picture, save
from tests.running import command, train
from trainer import UserError
from trainer.images import CenterCrop, ImageFolder, find_images
from trainer.recipes.table_encoding import Encoding
from trainer.recipes.tabular import Mlp
from trainer.recipes.volume3d import VolumeNet
from trainer.tools.after_training.prediction_table import rows_of, text_cell

slow = pytest.mark.slow
TABULAR = "recipe=tabular recipe.target=y recipe.width=8 train.batch_size=4"
MINE = """
import torch
from toy import Toy, rows
from trainer import Recipe

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return zip(*rows(21, 2))

class Mine(Toy):
    stream: bool = False

    def dataset(self, split):
        return Stream() if self.stream and split == "val" else super().dataset(split)

    def predict(self, model, batch):
        return {"number": batch[2], "y": model(batch[0]), "draw": torch.rand(len(batch[0]))}
"""


def predict(*arguments, ranks=1):
    """The rows of the file, and what was printed."""
    result = command(["predict", *arguments, "--to", "out.csv", "--overwrite"], ranks)
    with open("out.csv", newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file)), result.output


def refusal(*arguments):
    return command(["predict", *arguments], check=False).error()


def column(rows, name):
    return [row[name] for row in rows]


def numbers(rows, *names):
    return np.array([[float(row[name]) for name in names] for row in rows])


@pytest.mark.parametrize("text", ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r=1", "-", "\uff1d1"])
def test_a_formula_becomes_text(text):
    assert text_cell(text) == f"'{text}"


@pytest.mark.parametrize("text", ["-1", "-1.5e-07", "+3", "a=b", ""])
def test_numbers_and_plain_text_stay(text):
    assert text_cell(text) == text


def test_values_of_any_shape_become_cells():
    values = {
        "pair": torch.tensor([[-0.1, 2.0], [3.0, 4.0]]),
        "boxes": [{"box": torch.tensor([[1, 2]])}, []],
        "text": ["=x", None],
        "half": torch.tensor([[0.5], [1.5]], dtype=torch.bfloat16),
    }
    assert rows_of(values, 2) == [
        {"pair_0": "-0.1", "pair_1": "2.0", "boxes": '{"box": [[1, 2]]}', "text": "'=x", "half": "0.5"},
        {"pair_0": "3.0", "pair_1": "4.0", "boxes": "[]", "text": "", "half": "1.5"},
    ]
    assert rows_of({"squeezed": torch.tensor(2)}, 1) == [{"squeezed": "2"}]


@pytest.mark.parametrize("values", [torch.zeros(2), {}, {"a": torch.tensor(1.0)}, {"a": [1]}, {"a": "xy"}])
def test_anything_but_one_value_a_sample_is_refused(values):
    with pytest.raises(UserError, match="predict"):
        rows_of(values, 2)


@slow
def test_images_keep_their_names_around_unreadable_files_on_any_number_of_ranks():
    class_tree("photos", count=4, classes=("=ant", "bee"))
    options = "recipe.arch=squeezenet1_1 recipe.image_size=32 train.batch_size=2 train.max_steps=2 data.workers=0"
    checkpoint = train(f"recipe=resnet18 data.path=photos {options}").checkpoint("best")
    shutil.rmtree("photos")
    for seed, name in enumerate(["=a.jpg", "b.png", "d.jpg", "inner/e.jpg"]):
        save(f"new/{name}", picture(seed))
    model = torchvision.models.squeezenet1_1(num_classes=2).eval()
    model.load_state_dict(checkpoint["model"])
    images = ImageFolder(find_images("new"), CenterCrop(32, 37))
    probabilities, labels = model(torch.stack([images[index][0] for index in range(4)])).softmax(1).max(1)
    for name in ("0.jpg", "1.jpg", "c.jpg"):
        Path("new", name).write_text("no picture")

    rows, output = predict("run", "data.path=new")
    assert column(rows, "file") == ["0.jpg", "1.jpg", "'=a.jpg", "b.png", "c.jpg", "d.jpg", "inner/e.jpg"]
    assert [bool(row["unreadable"]) for row in rows] == [not row["prediction"] for row in rows]
    readable = [row for row in rows if row["prediction"]]
    assert column(readable, "prediction") == [("'=ant", "bee")[label] for label in labels]
    assert numbers(readable, "probability")[:, 0] == pytest.approx(probabilities.tolist(), abs=1e-5)
    assert "3 sample(s) couldn't be read" in output

    (alone,), _ = predict("run", "data.path=new/d.jpg")
    assert alone["file"].endswith("d.jpg")
    assert float(alone["probability"]) == pytest.approx(probabilities[2].item(), abs=1e-5)

    on_two, _ = predict("run", "data.path=new", "data.workers=1", ranks=2)
    for row, other in zip(rows, on_two, strict=True):
        assert float(other.pop("probability") or 0) == pytest.approx(float(row.pop("probability") or 0), abs=1e-5)
        assert other == row


@slow
def test_every_row_of_a_table_is_predicted_in_the_targets_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=40), "kind": rng.choice(["007", "x"], 40), "id": 0})
    frame.assign(y=frame.a * 10 - 500).to_csv("train.csv", index=False)
    checkpoint = train(f"{TABULAR} data.path=train.csv recipe.ignore=[id] train.epochs=1").checkpoint("best")
    Path("train.csv").unlink()
    Path("new.csv").write_text("Kind,a\n007,1.5\n,\n\nnew,?\n007,-1\nTotal,0.5\n")
    new = pd.DataFrame({"kind": ["007", None, "new", "007", "Total"], "a": [1.5, None, None, -1, 0.5]})
    encoding = Encoding(**checkpoint["metadata"]["encoding"])
    model = Mlp(encoding, 8, 2, 1)
    model.load_state_dict(checkpoint["model"])
    mean, spread = checkpoint["metadata"]["target_scaling"]
    expected = model(*encoding(new)).detach().numpy() * spread + mean

    rows, _ = predict("run", "data.path=new.csv")
    assert column(rows, "index") == list("01234")
    assert numbers(rows, "prediction") == pytest.approx(expected, rel=1e-6)
    new.to_parquet("new.parquet")
    assert predict("run", "data.path=new.parquet")[0] == rows

    Path("other.csv").write_text("kind,b\nx,1\n")
    assert "no column 'a', which the checkpoint names" in refusal("run", "data.path=other.csv")
    assert "already exists" in refusal("run", "data.path=new.csv", "--to=out.csv")
    assert "is the data itself" in refusal("run", "data.path=new.csv", "--to=new.csv", "--overwrite")
    assert not [*Path().glob("predictions.csv"), *Path().glob(".*partial")]


@slow
def test_classes_are_spelt_as_in_the_table():
    Path("train.csv").write_text("x,y\n" + "a,-1\nb,2\n" * 10)
    Path("new.csv").write_text('x\nb\n""\na\n')
    train(f"{TABULAR} data.path=train.csv train.epochs=4 optim.lr=0.05")
    first, _, last = column(predict("run", "data.path=new.csv")[0], "prediction")
    assert (first, last) == ("2", "-1")


@slow
def test_a_run_of_the_first_release_predicts():
    Path("new.csv").write_text("b,a\n0,0\n7,1\n")
    run = FIXTURES / "format1_tables/codes"
    rows, _ = predict(str(run), "data.path=new.csv")
    classes = torch.load(run / "checkpoints/last.pt")["metadata"]["classes"]
    assert len(rows) == 2 and set(numbers(rows, "prediction").flat) <= set(classes)


@slow
def test_volumes_need_no_targets():
    rng = np.random.default_rng(0)
    volumes = rng.random((12, 2, 5, 5, 5), np.float32)
    np.savez("train.npz", volumes=volumes, targets=rng.random((12, 2)))
    run = train("recipe=volume3d data.path=train.npz recipe.width=2 train.batch_size=4 train.epochs=1")
    model = VolumeNet(2, 2, torch.zeros(1, 2)).eval()
    model.load_state_dict(run.checkpoint("best")["model"])
    expected = model(torch.from_numpy(volumes[:2])).detach().numpy()
    np.save("both.npy", volumes[:2])
    Path("new").mkdir()
    Path("new/1.npy").write_text("no array")
    np.save("new/2.npy", volumes[0])
    np.save("new/10.npy", volumes[1])

    rows, _ = predict("run", "data.path=both.npy")
    assert numbers(rows, "prediction_0", "prediction_1") == pytest.approx(expected, abs=1e-6)
    rows, _ = predict("run", "data.path=new")
    assert column(rows, "file") == ["1.npy", "2.npy", "10.npy"] and "Can't read" in rows[0]["unreadable"]
    assert numbers(rows[1:], "prediction_0", "prediction_1") == pytest.approx(expected, abs=1e-6)


@slow
def test_lenet_needs_no_labels_file():
    images = struct.pack(">4I", 0x803, 4, 12, 12) + bytes(144 * 2) + b"\xff" * 144 * 2
    for name in ("first/train", "new/t10k"):
        Path(name).parent.mkdir()
        Path(f"{name}-images-idx3-ubyte").write_bytes(images)
    Path("first/train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 4) + bytes([1, 1, 0, 0]))
    train("recipe=lenet data.path=first train.batch_size=4 train.epochs=10 optim.lr=0.02")
    assert column(predict("run", "data.path=new")[0], "prediction") == list("1100")


@slow
def test_a_users_recipe_gives_the_same_rows_on_two_ranks():
    Path("mine.py").write_text(MINE)
    train("recipe=mine train.batch_size=5 train.max_steps=2")
    rows, _ = predict("run")
    assert column(rows, "index") == column(rows, "number") == [str(index) for index in range(21)]
    streamed, _ = predict("run", "recipe.stream=true", ranks=2)
    names = ("index", "number", "y_0", "y_1", "draw")
    assert numbers(streamed, *names) == pytest.approx(numbers(rows, *names), abs=1e-6)


@slow
def test_a_collate_that_sorts_mixes_up_no_rows():
    collate = "    def collate(self, samples):\n        return super().collate(sorted(samples, key=lambda s: -s[2]))\n"
    Path("mine.py").write_text(MINE + collate)
    train("recipe=mine train.batch_size=5 train.max_steps=1")
    rows, _ = predict("run")
    assert len(rows) == 21 and column(rows, "index") == column(rows, "number")


@slow
@pytest.mark.parametrize("member", ["predict: bool = False", "def predict(self, inputs): return inputs"])
def test_a_recipe_with_its_own_use_of_the_name_still_trains(member):
    Path("mine.py").write_text(f"from toy import Toy\nfrom trainer import Recipe\nclass Mine(Toy):\n    {member}\n")
    run = train("recipe=mine train.batch_size=5 train.max_steps=1")
    assert run.summary["steps"] == 1
    assert "Give its present `predict` another name" in refusal("run")
