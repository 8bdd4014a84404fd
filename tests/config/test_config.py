import re
from pathlib import Path

import pytest
import yaml

from tests.folders import ROOT
from tests.running import command, train
from trainer import UserError
from trainer.config.compose import load, to_yaml
from trainer.config.schema import Config
from trainer.config.typed import spell, walk


@pytest.mark.slow
def test_resnet50_has_torchvisions_published_settings():
    config, _ = load(["recipe=resnet50", "data.path=photos"])
    optim = config.optim
    assert (config.train.batch_size, config.train.epochs) == (256, 90)
    assert (optim.name, optim.lr, optim.momentum, optim.weight_decay) == ("sgd", 0.1, 0.9, 1e-4)
    assert (optim.schedule, optim.step_epochs, optim.step_gamma) == ("step", 30, 0.1)
    assert load(["recipe=vgg16", "data.path=photos"])[0].recipe["arch"] == "vgg16"


def test_the_modern_recipes_have_torchvisions_published_settings():
    v2, _ = load(["recipe=resnet50_v2", "data.path=photos"])
    assert (v2.train.batch_size, v2.train.epochs, v2.optim.lr, v2.optim.decay_norms) == (1024, 600, 0.5, False)
    assert [v2.recipe[key] for key in ("arch", "image_size", "auto_augment")] == ["resnet50", 176, "trivial_wide"]
    vit, _ = load(["recipe=vit_b_16", "data.path=photos"])
    assert (vit.train.batch_size, vit.optim.name, vit.optim.lr, vit.train.clip_norm) == (4096, "adamw", 0.003, 1)


@pytest.mark.slow
def test_a_users_recipe_keeps_a_name_that_a_built_in_one_has_too():
    Path("vit_b_16.py").write_text(Path("toy.py").read_text())
    assert load(["recipe=vit_b_16"])[0].optim == load(["recipe=toy"])[0].optim
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/recipe/resnet50_v2.yaml").write_text("# @package _global_\ndefaults: [resnet50, _self_]\nseed: 7\n")
    Path("conf/recipe/birds.yaml").write_text("# @package _global_\ndefaults: [resnet50_v2]\n")
    for name in ("resnet50_v2", "birds"):
        config, _ = load([f"recipe={name}", "data.path=x"])
        assert (config.seed, config.train.epochs) == (7, 90)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.batchsize=3", "Did you mean train.batch_size?"),
        ("lr=3", "Did you mean optim.lr?"),
        ("+trian.epochs=3", "Did you mean train.epochs?"),
        ("recipe.arc=vgg16", "Did you mean recipe.arch?"),
        ("recipe=resnet5", "Did you mean resnet50?"),
        ("strategy=dpp", "Did you mean dp?"),
        ("speed.precision=bf61", "Did you mean bf16?"),
        ("speed.compile=ture", "Did you mean true?"),
        ("data.workers=many", "It takes: auto, N."),
        ("data.workers=-1", "at least 0"),
        ("train.epochs=true", "It takes: N, null."),
        ("recipe.image_size=big", "It takes: N."),
        ("optim.lr=0.1,0.2", "Add --multirun"),
        ("optim.lr=nan", "It takes: a number."),
        ("seed='3'", "It is in quotes"),
        ("epochs", "Write key=value"),
        ("train.batch_size=8 train.batch_per_device=4", "are alternatives"),
    ],
)
def test_a_mistake_names_its_cure(override, expected):
    with pytest.raises(UserError) as error:
        load(["recipe=resnet50", *override.split()])
    assert expected in str(error.value)


def test_a_misspelt_option_of_a_users_recipe_is_named_with_or_without_a_plus(capsys):
    with pytest.raises(UserError, match=r"Did you mean recipe\.samples\?"):
        load(["recipe=toy", "recipe.sampels=3"])
    load(["recipe=toy", "+recipe.colour=3"])
    assert not capsys.readouterr().out
    load(["recipe=toy", "+recipe.sampels=3"])
    assert "nothing seems to read recipe.sampels. Did you mean recipe.samples?" in capsys.readouterr().out


@pytest.mark.slow
def test_a_mistake_is_reported_once_under_several_ranks():
    assert train("recipe=toy optim.lrr=1", 2, check=False, fresh=True).error().startswith("Unknown key optim.lrr. Did")


@pytest.mark.parametrize("path", ["My Photos/été (1)", "a,b", "x=1/[old]", "2024", "it's", "null-ish\\"])
def test_any_path_can_be_typed_bare(path):
    assert load(["recipe=toy", f"data.path={path}"])[0].data.path == path


def test_a_limit_that_the_user_gives_replaces_the_recipes():
    train_config = load(["recipe=resnet50", "data.path=x", "train.max_steps=9", "train.batch_per_device=4"])[0].train
    assert (train_config.epochs, train_config.max_steps, train_config.batch_size) == (None, 9, None)
    assert load(["recipe=resnet50", "data.path=x", "train.max_steps=9", "train.epochs=90"])[0].train.epochs == 90


@pytest.mark.slow
def test_the_users_conf_folder_is_found():
    Path("conf/recipe").mkdir(parents=True)
    Path("conf/experiment").mkdir()
    Path("conf/recipe/toy.yaml").write_text("samples: 99\n")
    Path("conf/recipe/birds.yaml").write_text("# @package _global_\ndefaults: [resnet18, _self_]\noptim: {lr: 0.5}\n")
    Path("conf/experiment/slow.yaml").write_text("# @package _global_\noptim: {lr: 1e-5}\n")
    Path("conf/config.yaml").write_text("seed: 7\n")
    assert load(["recipe=toy"])[0].recipe["samples"] == 99
    birds = load(["recipe=birds", "data.path=x"])[0]
    assert (birds.recipe["arch"], birds.optim.lr, birds.seed) == ("resnet18", 0.5, 7)
    assert load(["recipe=birds", "+experiment=slow"])[0].optim.lr == 1e-5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("overrides", ["recipe=toy train.max_steps=3 recipe.noise=1", "recipe=resnet18 devices=[0]"])
def test_a_saved_config_loads_as_it_was(overrides, encoding):
    config, _ = load(overrides.split())
    Path("saved.yaml").write_text(to_yaml(config), encoding)
    assert load([], Path("saved.yaml"))[0] == config


@pytest.mark.slow
def test_help_and_cfg():
    text = command(["--help"]).output
    assert all(word in text for word in ("resnet50", "toy", "train.batch_size", "speed.cuda_graph"))
    assert "recipe.arch=resnet18" in command(["recipe=resnet18", "--help"]).output
    assert yaml.safe_load(command(["recipe=toy", "optim.lr=0.5", "--cfg", "job"]).output)["optim"]["lr"] == 0.5
    assert not Path("runs").exists()


@pytest.mark.slow
def test_multirun_runs_each_value_in_its_own_folder():
    train("--multirun recipe=toy train.max_steps=2 train.batch_size=20 optim.lr=0.1,0.2")
    assert [yaml.safe_load(Path(f"run/{job}/config.yaml").read_text())["optim"]["lr"] for job in (0, 1)] == [0.1, 0.2]


@pytest.mark.slow
def test_multirun_is_refused_under_several_ranks():
    message = train("--multirun recipe=toy optim.lr=0.1,0.2", ranks=2, check=False).error()
    assert "python -m trainer --multirun recipe=toy optim.lr=0.1,0.2" in message


@pytest.mark.slow
def test_ranks_share_one_default_folder():
    command(["recipe=toy", "train.max_steps=3", "train.batch_size=20", "recipe.val_samples=0"], ranks=2)
    (folder,) = Path("runs/toy").iterdir()
    assert all((folder / name).is_file() for name in ("config.yaml", "summary.json", "checkpoints/best.pt"))
    assert not Path("outputs").exists()


def test_the_manual_lists_every_key_with_its_default():
    manual = (ROOT / "docs/configuration.md").read_text()
    listed = dict(re.findall(r"^\| `([\w.]+)` \| `(.*?)` \|", manual, re.MULTILINE))
    assert listed == {name: spell(field.default) for name, field in walk(Config)}


@pytest.mark.slow
def test_the_readmes_recipe_learns():
    readme = (ROOT / "README.md").read_text()
    Path("mine.py").write_text(readme.partition("```python\n")[2].partition("```")[0])
    losses = [
        loss for _, loss in train("recipe=mine recipe.width=128 train.epochs=5 optim.lr=0.01").scalars("val/loss")
    ]
    assert len(losses) == 5 and losses[-1] < losses[0] / 2
