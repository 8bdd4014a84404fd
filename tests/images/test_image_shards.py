"""Images in tar and Parquet shards: the same samples as from their folder, on every path and in the built-in recipe."""

import csv
import json
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from torch.utils.data import Subset
from torchvision import transforms as v1

from tests.pictures import KERNEL_PATHS, class_tree, make_source, save, whole_batch
from tests.running import command, train
from tests.shards.conftest import own_cache  # noqa: F401
from tests.shards.stored import bytes_read, url, write_tar
from trainer import UserError, messages
from trainer.config.compose import load
from trainer.data.blocks import point_out_hidden_shards
from trainer.data.feed import Feed
from trainer.data.order import Order
from trainer.data.sources import Collator
from trainer.images import CenterCrop, ImageFiles, ImageFolder, ImageShards
from trainer.images.index import scan_classes
from trainer.training.image_inputs import look_for_images

KINDS = ["tar", "parquet"]
STOCK = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])
SMALL = "recipe=resnet18 recipe.image_size=32 train.batch_size=8 data.path=shards speed.cudnn_benchmark=false"


def photos(count=6, size=(48, 40)):
    """Their listing, and each as (content, label)."""
    class_tree("photos", count, size=size)
    save("photos/bee/z.png")
    files, _ = scan_classes("photos")
    return files, [(files.read(index), int(files.labels[index])) for index in range(len(files))]


def write(path, samples, classes=("ant", "bee"), columns=("image", "label")):
    """As WebDataset or Hugging Face datasets does, by the extension."""
    if path.endswith(".tar"):
        fields = [{"cls": str(label).encode(), "jpg": content} for content, label in samples]
        write_tar(path, [(f"k{key}.{name}", value) for key, own in enumerate(fields) for name, value in own.items()])
        return
    images = [{"bytes": content, "path": f"k{key}.jpg"} for key, (content, _) in enumerate(samples)]
    features = {columns[1]: {"names": classes, "_type": "ClassLabel"}}
    table = pa.table([images, [label for _, label in samples]], list(columns))
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    Path(path).parent.mkdir(exist_ok=True)
    pq.write_table(table, path, row_group_size=2)


def epoch(dataset, path, order, workers=0):
    """All of its images and labels through a Feed, and the bad files."""
    source, bad = make_source(dataset, path, training=order.training, workers=workers)
    plan = SimpleNamespace(cores=SimpleNamespace(workers=SimpleNamespace(value=workers)))
    plan.prefetch = SimpleNamespace(value=1)
    collator = Collator(list, 1, torch.device("cpu"), False)
    with closing(Feed(dataset, "images", collator, order, plan, source)) as feed:
        images, labels = zip(*(batch[0].data for batch in feed), strict=True)
    return torch.cat(images).cpu(), torch.cat(labels).tolist(), bad.found


def recipe_files(*overrides):
    config, kind = load(["recipe=resnet18", *overrides])
    return kind.from_config(config).files


@pytest.mark.parametrize("kind", KINDS)
def test_shards_give_their_folders_samples_and_validate_each_once(kind):
    files, samples = photos()
    write(f"shards/0.{kind}", samples[:4])
    write(f"shards/1.{kind}", samples[4:])
    shards = ImageShards("shards", STOCK, window_mb=0.01)
    expected, labels, _ = epoch(ImageFolder(files, STOCK), "cpu", Order(0, 3, training=False))
    ranks = [epoch(shards, "cpu", Order(0, 2, rank, 3, training=False)) for rank in range(3)]
    assert torch.equal(torch.cat([images for images, _, _ in ranks]), expected)
    assert [label for _, own, _ in ranks for label in own] == labels
    rest, held_out = ImageShards("shards", CenterCrop(8)).hold_out(2)
    assert len(rest) == 11 and torch.equal(held_out[1][0], ImageFolder(files, CenterCrop(8))[12][0])
    assert shards.classes == (files.classes if kind == "parquet" else ())


@pytest.mark.parametrize("path", KERNEL_PATHS)
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_path_gives_the_cpu_paths_batches_and_reads_each_block_once(kind, path):
    write(f"a.{kind}", photos(3, (128, 104))[1][1:])
    shards = ImageShards(url(f"a.{kind}"), STOCK, window_mb=0.01)
    order = Order(0, 2, epochs=1)
    bytes_read()
    expected, labels, _ = epoch(shards, "cpu", order)
    size = bytes_read()
    images, same_labels, _ = epoch(shards, path, order, workers=2)
    assert same_labels == labels != sorted(labels)
    assert (images - expected).abs().mean((1, 2, 3)).max() < 1 / 255
    assert 0 < bytes_read() <= size < 1.2 * Path(f"a.{kind}").stat().st_size


def test_what_keeps_shards_from_the_gpu_or_from_their_blocks_is_named():
    write("a.tar", photos()[1])
    shards = ImageShards("a.tar", STOCK)
    found = look_for_images(shards, own_collate=False, on_gpu=True)
    assert found.for_gpu is not None and found.is_sharded
    found = look_for_images(ImageShards("a.tar", [STOCK, v1.Lambda(abs)]), own_collate=False, on_gpu=True)
    assert (found.for_gpu, found.kept_on_cpu) == (None, "the transform Lambda")
    point_out_hidden_shards(shards)
    assert not messages.notices
    point_out_hidden_shards(Subset(shards, [0]))
    assert "one sample at a time" in messages.notices[0]


@pytest.mark.parametrize("path", ["cpu", *KERNEL_PATHS])
@pytest.mark.parametrize(("kind", "name"), [("tar", "a.tar#k1"), ("parquet", "a.parquet#1 (k1.jpg)")])
def test_a_bad_image_is_named_and_replaced_or_left_out(kind, name, path):
    _, samples = photos(1)
    write(f"a.{kind}", [samples[0], (samples[1][0][:-300], 1), samples[0]])
    shards = ImageShards(f"a.{kind}", CenterCrop(8))
    order = Order(0, 3, epochs=1)
    _, labels, bad = epoch(shards, path, order)
    assert labels == [0, 0, 0] and list(bad) == [name]
    assert epoch(shards, path, replace(order, training=False))[1] == [0, 0]


def test_too_many_bad_images_end_the_run():
    write("a.tar", [photos(1)[1][0], *[(b"junk", 0)] * 4])
    with pytest.raises(UserError, match=r"4 of 5 images .*data\.max_bad_share.* a\.tar#k1"):
        epoch(ImageShards("a.tar", STOCK), "cpu", Order(0, 5, training=False))


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("a.tar", 2, r"a\.tar#k1 has the label 2, but 2 classes"),
        ("a.tar", "bee", "has the label b'bee'"),
        ("a.parquet", -1, r"a\.parquet#1 .* has the label -1"),
        ("a.parquet", 0.5, "has the label 0.5"),
        ("a.parquet", None, "has the label None"),
    ],
)
def test_a_wrong_label_is_an_error(name, label, message):
    content, _ = photos(1)[1][0]
    write(name, [(content, 0), (content, label)])
    source, _ = make_source(ImageShards(name, STOCK, classes=["ant", "bee"]), "cpu")
    with pytest.raises(UserError, match=message):
        whole_batch(source, 2)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("label", [1.0, "1"])
def test_a_whole_number_is_a_label_in_any_type(kind, label):
    write(f"a.{kind}", [(photos(1)[1][0][0], label)])
    assert ImageShards(f"a.{kind}", STOCK)[0][1] == 1


def test_files_of_another_kind_are_refused_at_once():
    _, samples = photos(1)
    write_tar("folders.tar", [("ant/0.jpg", samples[0][0])])
    write_tar("dots.tar", [("ant.0.jpg", samples[0][0]), ("ant.0.cls", b"0")])
    write_tar("text.tar", [("0.txt", b"a")])
    write("paths.parquet", [(None, 0), *samples])
    pq.write_table(pa.table({"x": [1]}), "table.parquet")
    write("two/a.parquet", samples)
    write("two/b.parquet", samples, classes=("bee", "ant"))
    expected = {
        "folders.tar": "must be unpacked",
        "dots.tar": r"fields 0\.jpg, 0\.cls.*no dot in KEY",
        "text.tar": "doesn't begin with images",
        "paths.parquet": "only the path",
        "table.parquet": "which column of table.parquet is the image",
        "two": "name different classes",
        "t*.*": "differ in format",
    }
    for paths, message in expected.items():
        with pytest.raises(UserError, match=message):
            ImageShards(paths, STOCK)


def test_a_local_parquet_file_may_hold_only_the_paths_of_its_images():
    files, _ = photos(1)
    images = [{"bytes": None, "path": files.path(index)} for index in range(3)]
    pq.write_table(pa.table({"image": images, "label": files.labels}), "a.parquet")
    assert torch.equal(ImageShards("a.parquet", CenterCrop(8))[2][0], ImageFolder(files, CenterCrop(8))[2][0])
    with pytest.raises(UserError, match="only the path"):
        ImageShards(url("a.parquet"), STOCK)
    Path("photos").rename("moved")
    with pytest.raises(UserError, match="holds only its path, which can't be read"):
        ImageShards("a.parquet", STOCK)


def test_the_recipe_finds_the_splits_and_never_guesses_the_classes():
    _, samples = photos(2)
    for kind in KINDS:
        write(f"{kind}/set-train-0.{kind}", samples, columns=("img", "kind"))
        write(f"{kind}/set-validation-0.{kind}", samples[:2], columns=("img", "kind"))
        write(f"{kind}/set-test-0.{kind}", [(samples[0][0], -1)])
    for path in ("parquet", "'parquet/*.parquet'", url("parquet")):
        found, val = recipe_files(f"data.path={path}")
        assert (len(found), len(val), found.classes) == (5, 2, ("ant", "bee"))
    found, val = recipe_files("data.path=tar/set-train-0.tar", "recipe.num_classes=3")
    assert found.classes == ("0", "1", "2") and val is None and "There is no validation" in messages.notices[-2]
    with pytest.raises(UserError, match=r"Add recipe\.num_classes=N"):
        recipe_files("data.path=tar")
    with pytest.raises(UserError, match=r"num_classes=3, but .* have 2 classes"):
        recipe_files("data.path=parquet", "recipe.num_classes=3")
    write("parquet/set-validation-0.parquet", samples, classes=("bee", "ant"))
    with pytest.raises(UserError, match="name different classes"):
        recipe_files("data.path=parquet")


def test_a_folder_of_images_stays_one_beside_stray_shards():
    _, samples = photos()
    before, _ = recipe_files("data.path=photos")
    for name in ("train.tar", "ant/train.parquet", "more/val.tar"):
        write(f"photos/{name}", samples)
    after, _ = recipe_files("data.path=photos")
    assert type(after) is ImageFiles and after.names == before.names and np.array_equal(after.spans, before.spans)


@pytest.mark.slow
def test_a_run_on_shards_is_evaluated_exported_and_used():
    _, samples = photos(8)
    write("shards/train-0.tar", samples)
    write("shards/val-0.tar", samples[4:12])
    write_tar("new.tar", [("a.jpg", samples[0][0]), ("b.jpg", b"")])
    run = train(f"{SMALL} recipe.arch=squeezenet1_1 recipe.num_classes=2 train.epochs=1 optim.lr=1e-3 data.cache=true")
    assert run.summary["steps"] == 2 and "in blocks" in run.summary["settings"]["cache"]["reason"]
    assert run.checkpoint()["block_order"]
    scored = command(["evaluate", "run/checkpoints/last.pt", "data.path=shards/val-0.tar", "--json"]).output
    assert json.loads(scored.splitlines()[-1])["loss"] == pytest.approx(run.summary["metrics"]["loss"], rel=1e-4)
    command(["predict", "run", "data.path=new.tar"])
    first, second = csv.DictReader(Path("predictions.csv").read_text().splitlines())
    assert first["file"] == "new.tar#a" and first["prediction"] in ("0", "1") and "empty" in second["unreadable"]
    command(["export", "run", "--to", "model.safetensors"])
    assert "CenterCrop" in safe_open("model.safetensors", "pt").metadata()["preprocessing"]


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_classifier_learns_from_shards_on_the_gpu(kind):
    _, samples = photos(16, (128, 104))
    write(f"shards/train-0.{kind}", samples[:-1])
    write(f"shards/val-0.{kind}", samples[13:19])
    run = train(f"{SMALL} recipe.num_classes=2 train.epochs=16 optim.lr=0.01 data.workers=2")
    assert run.checkpoint("best")["metrics"]["accuracy"] == 1
    assert run.summary["settings"]["decode"]["value"] in ("gpu", "workers") and "refused" not in run.output
