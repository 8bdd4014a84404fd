"""Rules for the source as a whole."""

import ast
import importlib

import pytest

from tests.folders import ROOT

SOURCES = [*ROOT.glob("trainer/**/*.py"), *ROOT.glob("recipes/*.py")]
# Private names that aren't torch's: Python's, numpy's, and the trainer's own.
NOT_TORCHS = {
    *("_replace", "_asdict", "_fields", "_exit", "_getframe", "_current_frames", "_SimpleCData", "_rand"),
    *("_implied_options", "_stored_run", "_record", "_can_skip_event", "_attn_implementation"),
}
RELEASED = {
    "trainer": "Recipe Update Monitor UserError notice suggest",
    "trainer.images": "CenterCrop ImageFiles ImageFolder RandomResizedCrop find_classes find_images read_rgb",
    "trainer.cli": "main",
    "trainer.recipes.table_encoding": "Encoding",
}


def private_names(source):
    for node in ast.walk(ast.parse(source.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names if alias.name.startswith("torch")]
            yield from (part for module in modules for part in module.split("."))


@pytest.mark.slow
def test_private_torch_names_stay_in_one_module():
    found = {
        f"{source.relative_to(ROOT)}: {name}"
        for source in SOURCES
        if source.name != "torch_compat.py"
        for name in private_names(source)
        if name.startswith("_") and not name.startswith("__") and name not in NOT_TORCHS
    }
    assert not found


@pytest.mark.parametrize("module", RELEASED)
def test_released_names_are_still_there(module):
    assert all(callable(getattr(importlib.import_module(module), name)) for name in RELEASED[module].split())


def test_the_tests_need_nothing_from_the_benchmarks():
    imports = [
        ast.unparse(node)
        for test in ROOT.glob("tests/**/*.py")
        for node in ast.walk(ast.parse(test.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    assert imports and not [line for line in imports if "benchmarks" in line]
