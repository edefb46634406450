"""The folders, and what each may import."""

import ast
import re
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

import pytest

from harness import ROOT

PACKAGE = ROOT / "nccl_spawn"
FILES = sorted(PACKAGE.glob("_*/**/*.py"))
CORE = ["_system", "_protocol", "_policy", "_report", "_supervisor", "_nodes"]
BASE = CORE[:2]
# A subfolder that is listed runs in another process than its parent's code does.
ALLOWED = {
    **{folder: CORE[:index] for index, folder in enumerate(CORE)},
    "_rank": BASE,
    "_preload": BASE,
    "_preload/server": [*BASE, "_rank", "_preload"],
    "_api": [*CORE, "_preload"],
    "_cli": [*CORE, "_preload"],
    "_jobs": CORE[:4],
    "_pytest": [*CORE, "_api"],
    "_pytest/rank": [*BASE, "_rank", "_pytest"],
}


def folder_of(parts):
    return next(name for name in ("/".join(parts[:2]), parts[0]) if name in ALLOWED)


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


def test_a_folder_imports_only_those_above_it():
    assert {folder_of(path.relative_to(PACKAGE).parts) for path in FILES} == set(ALLOWED)
    for path in FILES:
        folder = folder_of(path.relative_to(PACKAGE).parts)
        ours = (name.split(".")[1:] for name in imports(path) if name.startswith("nccl_spawn."))
        assert set(map(folder_of, ours)) <= {folder, *ALLOWED[folder]}, path


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def test_no_imports_go_in_a_circle_not_even_those_for_types():
    modules = {module_of(path): path for path in FILES}
    graph = {
        module: {each for name in imports(path) for each in (name, name.rpartition(".")[0])}
        for module, path in modules.items()
    }
    assert set(modules) <= set(TopologicalSorter(graph).static_order())


def test_the_patches_depend_on_the_rest_of_a_rank_and_not_the_other_way():
    for path in PACKAGE.glob("_rank/*/*.py"):
        if path.parent.name != "patches":
            assert not [name for name in imports(path) if ".patches." in name], path


def test_the_policy_imports_nothing_that_does_input_or_output():
    harmless = (
        r"(collections|itertools|typing|enum|functools|re|signal|nccl_spawn\._(policy|protocol))\b"
    )
    harmless += r"|nccl_spawn\._system\.(signals|sweep\.Leftover)"
    for path in (PACKAGE / "_policy").glob("**/*.py"):
        assert [name for name in imports(path) if not re.match(harmless, name)] == [], path


def test_the_docs_list_every_folder_and_every_patch():
    text = (ROOT / "docs/architecture.md").read_text()
    assert set(re.findall(r"^\| `(_[\w/]+)/`", text, re.M)) == set(ALLOWED)
    table = text.partition("## What a rank changes")[2].partition("\n## ")[0]
    patches = {path.name for path in PACKAGE.glob("**/patches/[!_]*.py")}
    assert set(re.findall(r"^\| `(\w+\.py)`", table, re.M)) == patches


@pytest.mark.parametrize("module", ["_protocol.messages", "_policy.events", "_policy.actions"])
def test_records_of_different_kinds_are_never_equal(module):
    module = import_module(f"nccl_spawn.{module}")
    classes = [each for each in vars(module).values() if hasattr(each, "_fields")]
    plain = {"Frame", "RankFds"}  # parts of messages
    own = [c for c in classes if c.__module__ == module.__name__ and c.__name__ not in plain]
    records = [kind(*[0] * len(kind._fields)) for kind in own]
    assert len(records) > 10
    for record in records:
        assert [each for each in records if each == record] == [record]
        assert sum(each != record for each in records) == len(records) - 1
        assert record
