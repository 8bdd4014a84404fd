import random
from pathlib import Path

import numpy as np
import pytest
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional

from tests.pictures import batches, class_tree, picture, save
from tests.running import assert_same_weights, train
from trainer.data.order import derive_seed
from trainer.images import CenterCrop, RandomResizedCrop

PATHS = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]
SMALL = "recipe=resnet18 recipe.image_size=32 train.batch_size=8 data.path=photos speed.cudnn_benchmark=false"


@pytest.mark.parametrize("path", PATHS)
def test_crops_match_pillow(path):
    rng = np.random.default_rng(0)
    for index, size in enumerate([(500, 375), (333, 500), (171, 128), (40, 30), (1200, 900), (225, 223)]):
        grainy = (np.asarray(picture(index, size)) + rng.normal(0, 20, (size[1], size[0], 3))).clip(0, 255)
        save(f"photos/{index}.jpg", Image.fromarray(grainy.astype(np.uint8)), quality=90, subsampling=index % 3)
    images = [Image.open(file) for file in sorted(Path("photos").iterdir())]
    ((training, _),) = batches("photos", RandomResizedCrop(224), path)
    ((validation, _),) = batches("photos", CenterCrop(224, 256), path)
    for index, image in enumerate(images):
        crop = RandomResizedCrop(224)(*image.size, random.Random(derive_seed(0, 0, index)))
        expected = functional.resized_crop(image, crop.top, crop.left, crop.height, crop.width, [224, 224])
        assert np.abs(training[index] - np.asarray(functional.hflip(expected) if crop.flip else expected)).mean() < 0.5
        assert (
            np.abs(validation[index] - np.asarray(functional.center_crop(functional.resize(image, 256), 224))).mean()
            < 0.5
        )


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers())
def test_crops_stay_inside_any_image(width, height, seed):
    for cropper in (RandomResizedCrop(32), CenterCrop(32, 36)):
        crop = cropper(width, height, random.Random(seed))
        assert 0 <= crop.left < crop.left + crop.width <= width and 0 <= crop.top < crop.top + crop.height <= height
        assert 0 <= crop.x <= crop.resized_width - 32 and 0 <= crop.y <= crop.resized_height - 32


def test_the_classifier_learns_and_loads_into_a_bare_torchvision_model():
    class_tree("photos/train", 16)
    class_tree("photos/val", 3)
    run = train(f"{SMALL} train.epochs=8 optim.lr=0.01 optim.warmup_epochs=1 recipe.label_smoothing=0.1")
    best = run.checkpoint("best")
    assert best["metrics"]["accuracy"] == 1 and best["metadata"]["classes"] == ["ant", "bee"]
    torchvision.models.resnet18(num_classes=2).load_state_dict(best["model"])


@pytest.mark.parametrize(("arch", "size"), [("alexnet", 32), ("vit_b_32", 100), ("maxvit_t", 64)])
def test_a_size_that_the_architecture_cannot_take_is_named(arch, size):
    class_tree("photos")
    error = train(f"{SMALL} recipe.arch={arch} recipe.image_size={size}", check=False).error()
    assert error.startswith(f"{arch} can't take recipe.image_size={size}. Use 224")


def test_the_demo_says_what_it_is():
    run = train("recipe=resnet18 recipe.image_size=32 train.max_steps=2")
    assert "DEMO" in run.output and "data.path=FOLDER" in run.output and run.summary["steps"] == 2


def test_image_batches_depend_on_neither_workers_nor_the_cache():
    class_tree("photos")
    plain = train(f"{SMALL} train.epochs=3 data.workers=0 data.cache=false speed.threads=1")
    cached = train(f"{SMALL} train.epochs=3 data.workers=2 speed.threads=1", folder="cached")
    assert cached.summary["settings"]["cache"]["value"] == "host"
    assert_same_weights(cached.checkpoint()["model"], plain.checkpoint()["model"], 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "how", ["", "data.cache=false speed.precision=fp16", "data.decode=cpu", "devices=[0,0] data.workers=0"]
)
def test_the_classifier_learns_on_the_gpu(how):
    class_tree("photos/train", 16)
    class_tree("photos/val", 3)
    run = train(f"{SMALL} train.epochs=16 optim.lr=0.01 data.workers=2 {how}")
    assert run.checkpoint("best")["metrics"]["accuracy"] == 1
    assert "refused" not in run.output and "failed" not in run.output


@pytest.mark.gpu
def test_workers_are_forked_before_any_thread_of_ours_runs():
    class_tree("photos", 40)
    Path("forks.py").write_text("""
import os, threading
from trainer.recipes.image_classification import ImageClassification
os.register_at_fork(before=lambda: print("forking beside", [t.name for t in threading.enumerate()], flush=True))
""")
    forks = [line for line in train(f"{SMALL} recipe=forks train.max_steps=2").output.splitlines() if "forking" in line]
    assert forks and not any("prefetch" in line or "reporter" in line for line in forks)
