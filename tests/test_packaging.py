import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.starting import TORCHRUN

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_outside_the_checkout(source, tmp_path):
    clone, site = tmp_path / "clone", tmp_path / "site"
    for name in ("trainer", "conf", "recipes"):
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, clone], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *arguments], check=True)
        requirement = f"git+{clone.as_uri()}"
    subprocess.run([*pip, "install", *offline, "--target", site, requirement], check=True)
    shutil.rmtree(clone)

    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"trainer"}
    assert (site / "trainer/conf/recipe/resnet50.yaml").is_file()
    arguments = ["recipe=resnet50", "recipe.image_size=32", "train.max_steps=2", "run.dir=run"]
    subprocess.run(
        [*TORCHRUN, "--standalone", "-m", "trainer", *arguments], check=True, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert Path("run/checkpoints/last.pt").is_file()
