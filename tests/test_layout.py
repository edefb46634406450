"""The folders, the names, and what installed copies depend on."""

import ast
import re
import sys
from collections import Counter
from importlib import import_module
from importlib.util import resolve_name

import pytest

from harness import ROOT

PACKAGE = ROOT / "nccl_spawn"
FILES = sorted(PACKAGE.glob("_*/**/*.py"))
CORE = ["_system", "_protocol", "_policy", "_report", "_supervisor", "_nodes"]
ALLOWED = {
    **{folder: CORE[:index] for index, folder in enumerate(CORE)},
    **{"_api": CORE, "_cli": CORE, "_pytest": [*CORE, "_api"], "_rank": CORE[:2]},
    "_jobs": CORE[:4],
}
OLD_ENTRY = PACKAGE / "_supervisor/cli.py"


def imports(path):
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{each.name}" for each in node.names)


def test_a_folder_imports_only_those_above_it():
    assert {path.relative_to(PACKAGE).parts[0] for path in FILES} == set(ALLOWED)
    for path in set(FILES) - {OLD_ENTRY}:
        folder = path.relative_to(PACKAGE).parts[0]
        used = {name.split(".")[1] for name in imports(path) if name.startswith("nccl_spawn.")}
        assert used <= {folder, *ALLOWED[folder]}, path


def test_the_policy_imports_nothing_that_does_input_or_output():
    harmless = r"(collections|typing|enum|re|signal|nccl_spawn\._(policy|protocol))\b"
    harmless += r"|nccl_spawn\._system\.(signals|sweep\.Leftover)"
    for path in (PACKAGE / "_policy").glob("*.py"):
        assert [name for name in imports(path) if not re.match(harmless, name)] == [], path


def test_no_two_modules_or_classes_share_a_name():
    names = Counter(path.name for path in FILES if path.name != "__init__.py")
    for path in FILES:
        top = ast.parse(path.read_text()).body
        names.update(node.name for node in top if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_docs_list_every_folder_and_every_patch():
    text = (ROOT / "docs/architecture.md").read_text()
    assert set(re.findall(r"^\| `(_\w+)/`", text, re.M)) == set(ALLOWED)
    table = text.partition("## What a rank changes")[2].partition("\n## ")[0]
    patches = {path.name for path in (PACKAGE / "_rank/patches").glob("[!_]*.py")}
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


def test_the_entry_point_of_earlier_installs_still_runs(spawn):
    code = "from nccl_spawn._supervisor.cli import main; main()"
    job = spawn([sys.executable, "-c", code, "--no-python", "echo", "ran"])
    assert (job.end(), job.out) == (0, "ran\n")
