import random
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import functional, v2

from tests.pictures import KERNEL_PATHS, PATHS, batches, class_tree, grainy, picture, save
from tests.running import assert_same_weights, train, train_on_two_nodes
from trainer import UserError
from trainer.config.compose import load
from trainer.data.order import derive_seed
from trainer.images import CenterCrop, ImageFolder, RandomResizedCrop, find_images
from trainer.images.crops import Crop
from trainer.recipes.augmentation import Augmentation, training_transforms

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


@pytest.mark.parametrize("path", PATHS)
def test_a_bicubic_squash_matches_pillow(path):
    save("photos/0.jpg", grainy(size=(128, 96)), quality=95, subsampling=0)
    ((found, _),) = batches("photos", CenterCrop(64, 71, bicubic=True, squash=True, round_down=True), path)
    expected = Image.open("photos/0.jpg").resize((71, 71), Image.Resampling.BICUBIC).crop((3, 3, 67, 67))
    assert np.abs(found[0] - np.asarray(expected)).mean() < 0.5


@pytest.mark.parametrize("path", KERNEL_PATHS)
def test_our_folder_takes_transforms_and_draws_them_alike_on_every_path(path):
    class_tree("photos", 3, size=(128, 104))
    options = Augmentation()
    vars(options).update(vertical_flip=True, max_rotation=20, auto_augment="trivial_wide", color_jitter=(0.3,))
    vars(options).update(random_grayscale=0.3, random_blur=0.5, random_erase=0.5)
    transforms = training_transforms(options, 32)
    (first, _), (second, _) = batches("photos", transforms, path, epochs=2)
    ((on_cpu, _),) = batches("photos", transforms, "cpu")
    assert np.abs(first - on_cpu).mean() < 1 and np.abs(first - second).mean() > 10


@pytest.mark.slow
@pytest.mark.parametrize("option", ["random_erase=2", "color_jitter=[1,2]", "max_rotation=-5"])
def test_an_augmentation_out_of_range_is_named(option):
    class_tree("photos")
    assert train(f"{SMALL} recipe.{option}", check=False).error().startswith(f"recipe.{option.partition('=')[0]}")


@pytest.mark.parametrize(
    ("name", "definition", "value"),
    [
        ("random_erase", "random_erase: float = 0.25", 0.25),
        ("color_jitter", "color_jitter = 0.4", 0.4),
        ("auto_augment", "auto_augment = 'ta_wide'", "ta_wide"),
        ("max_shift", "max_shift = abs", abs),
        ("vertical_flip", "def __init__(self): self.vertical_flip = 0.1", 0.1),
    ],
)
def test_a_subclass_keeps_its_own_meaning_of_an_augmentations_name(name, definition, value, capsys):
    class_tree("photos")
    base = "from trainer.recipes.image_classification import ImageClassification"
    Path(f"own_{name}.py").write_text(f"{base}\nclass Own(ImageClassification):\n    {definition}\n")
    config, kind = load([f"recipe=own_{name}", "data.path=photos"])
    recipe = kind.from_config(config)
    assert recipe.dataset("train").crop == RandomResizedCrop(224) and getattr(recipe, name) == value
    assert f"Own has its own {name}" in capsys.readouterr().out


class Squeeze(NamedTuple):
    size: int

    def __call__(self, width, height, rng):
        return Crop(0, 0, width, height, self.size, self.size)


@pytest.mark.parametrize(
    ("given", "white"),
    [
        (Squeeze(8), (1 - 0.485) / 0.229),
        (torchvision.transforms.Resize(8), (1 - 0.485) / 0.229),
        (lambda image: image.resize((8, 8)), (1 - 0.485) / 0.229),
        (
            [CenterCrop(8), torchvision.transforms.RandomApply([torchvision.transforms.RandomErasing(1)], 1)],
            (1 - 0.485) / 0.229,
        ),
        ([CenterCrop(8), lambda image: 3 * functional.to_tensor(image)], 3),
        ([v2.Resize(8), v2.ToImage(), v2.ToDtype(torch.float32)], 255),
    ],
)
def test_our_folder_normalizes_once_and_only_what_isnt_float_yet(given, white):
    save("photos/white.png", Image.new("RGB", (20, 20), "white"))
    image, _ = ImageFolder(find_images("photos"), given)[0]
    assert image.shape == (3, 8, 8) and image[0].max() == pytest.approx(white)


@pytest.mark.parametrize("to_floats", [torchvision.transforms.ToTensor(), functional.to_tensor])
def test_a_mean_that_wouldnt_be_applied_is_refused(to_floats):
    class_tree("photos")
    with pytest.raises(UserError, match="to a Normalize"):
        ImageFolder(find_images("photos"), [to_floats], mean=(0.5,) * 3)[0]
    unchanged, _ = ImageFolder(find_images("photos"), [to_floats], mean=(0, 0, 0), std=(1, 1, 1))[0]
    assert torch.equal(unchanged, ImageFolder(find_images("photos"), [to_floats])[0][0])


@pytest.mark.slow
def test_a_signal_ends_the_filling_of_the_caches():
    class_tree("photos", 400, size=(8, 8))
    Path("stopped.py").write_text("""
import os, signal, time
from trainer.images.cache import HostCache
from trainer.recipes.image_classification import ImageClassification

def put(self, index, pixels):
    time.sleep(0.01)
    print("cached", index, flush=True)
    if index == 100 and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGTERM)

HostCache.put = put
""")
    run = train_on_two_nodes(f"{SMALL} recipe=stopped train.epochs=3 data.workers=0", check=False)
    assert "Saved at step 0" in run.output and "cached 100" in run.output and "cached 700" not in run.output


@pytest.mark.slow
def test_the_v2_recipe_runs():
    class_tree("photos")
    sizes = "recipe.image_size=32 recipe.val_crop_size=40 recipe.val_resize=42 train.batch_size=8"
    run = train(f"recipe=resnet50_v2 recipe.arch=resnet18 {sizes} data.path=photos train.max_steps=2")
    assert run.summary["steps"] == 2 and run.summary["metrics"]["loss"] > 0


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers())
def test_crops_stay_inside_any_image(width, height, seed):
    for cropper in (RandomResizedCrop(32), CenterCrop(32, 36)):
        crop = cropper(width, height, random.Random(seed))
        assert 0 <= crop.left < crop.left + crop.width <= width and 0 <= crop.top < crop.top + crop.height <= height
        assert 0 <= crop.x <= crop.resized_width - 32 and 0 <= crop.y <= crop.resized_height - 32


@pytest.mark.slow
def test_the_classifier_learns_and_loads_into_a_bare_torchvision_model():
    class_tree("photos/train", 16)
    class_tree("photos/val", 3)
    run = train(f"{SMALL} train.epochs=8 optim.lr=0.01 optim.warmup_epochs=1 recipe.label_smoothing=0.1")
    best = run.checkpoint("best")
    assert best["metrics"]["accuracy"] == 1 and best["metadata"]["classes"] == ["ant", "bee"]
    torchvision.models.resnet18(num_classes=2).load_state_dict(best["model"])


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "size"), [("alexnet", 32), ("vit_b_32", 100), ("maxvit_t", 64)])
def test_a_size_that_the_architecture_cannot_take_is_named(arch, size):
    class_tree("photos")
    error = train(f"{SMALL} recipe.arch={arch} recipe.image_size={size}", check=False).error()
    assert error.startswith(f"{arch} can't take recipe.image_size={size}. Use 224")


@pytest.mark.slow
def test_the_demo_says_what_it_is():
    run = train("recipe=resnet18 recipe.image_size=32 train.max_steps=2")
    assert "DEMO" in run.output and "data.path=FOLDER" in run.output and run.summary["steps"] == 2


@pytest.mark.slow
def test_image_batches_depend_on_neither_workers_nor_the_cache():
    class_tree("photos")
    plain = train(f"{SMALL} train.epochs=3 data.workers=0 data.cache=false speed.threads=1")
    cached = train(f"{SMALL} train.epochs=3 data.workers=2 speed.threads=1", folder="cached")
    assert cached.summary["settings"]["cache"]["value"] == "host"
    assert_same_weights(cached.checkpoint()["model"], plain.checkpoint()["model"], 0)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    "how",
    [
        "",
        "data.cache=false speed.precision=fp16 recipe.random_erase=0.2",
        "data.decode=cpu",
        "data.decode=workers",
        "devices=[0,0] data.workers=0",
    ],
)
def test_the_classifier_learns_on_the_gpu(how):
    class_tree("photos/train", 16, size=(128, 104))
    class_tree("photos/val", 3, size=(128, 104))
    run = train(f"{SMALL} train.epochs=16 optim.lr=0.01 data.workers=2 {how}")
    assert run.checkpoint("best")["metrics"]["accuracy"] == 1
    assert "refused" not in run.output and "failed" not in run.output


@pytest.mark.slow
@pytest.mark.gpu
def test_two_ranks_train_from_their_caches_as_they_do_without():
    class_tree("photos", 20, size=(128, 104))
    job = f"{SMALL} train.epochs=3 data.workers=1 speed.precision=fp32 optim.lr=0"  # BatchNorm's statistics still move.
    cached, plain = train_on_two_nodes(job, "cached"), train_on_two_nodes(f"{job} data.cache=false")
    assert "filled before the first step" in cached.summary["settings"]["cache"]["reason"]
    assert_same_weights(cached.checkpoint()["model"], plain.checkpoint()["model"], 1e-3)


@pytest.mark.slow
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
