import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.starting import TORCHRUN

ROOT = Path(__file__).parents[1]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_wheel_and_a_git_url_install_the_same_copy_which_runs_outside_the_checkout(tmp_path):
    clone, site, from_git = tmp_path / "clone", tmp_path / "site", tmp_path / "from_git"
    for name in ("trainer", "conf", "recipes"):
        shutil.copytree(ROOT / name, clone / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    git = ["git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *arguments], check=True)
    pip, offline = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, clone], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    for target, requirement in ((site, wheel), (from_git, f"git+{clone.as_uri()}")):
        subprocess.run([*pip, "install", *offline, "--no-compile", "--target", target, requirement], check=True)
    shutil.rmtree(clone)

    assert contents(from_git / "trainer") == contents(site / "trainer")
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {"trainer"}
    assert (site / "trainer/conf/recipe/resnet50.yaml").is_file()
    arguments = ["recipe=resnet50", "recipe.image_size=32", "train.max_steps=2", "run.dir=run"]
    subprocess.run(
        [*TORCHRUN, "--standalone", "-m", "trainer", *arguments], check=True, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert Path("run/checkpoints/last.pt").is_file()
