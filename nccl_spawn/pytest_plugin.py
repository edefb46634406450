"""Declares the options and markers. Until one is used, nothing else of ours is imported."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ._pytest.forks import Forks

_FLAGS = {
    "fail_on_leak": "fail a test that leaves a process behind, and end that process",
    "warn_on_leak": "only list what --fail-on-leak would find; this wins over it",
    "nccl_spawn_patch_torch": "make torch.multiprocessing.spawn and start_processes nccl_spawn's",
}
_MARKERS = [
    'nccl_spawn(nprocs=2, backend="gloo", timeout=None): run the test and its fixtures in fresh '
    "ranks, with the process group ready",
    "allow_leaks: --fail-on-leak does not blame this test for the processes that it starts",
]
_FORKS = pytest.StashKey["Forks"]()


def pytest_addoption(parser: pytest.Parser) -> None:
    for name, text in _FLAGS.items():
        flag = "--" + name.replace("_", "-")
        parser.getgroup("nccl_spawn").addoption(flag, action="store_true", help=text)
        parser.addini(name, text, type="bool", default=False)
    text = "command lines, as shell patterns, for which --fail-on-leak blames no test"
    parser.addini("allowed_leaks", text, type="linelist", default=[])


def _is_in_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("nccl_spawn-rank")


def pytest_configure(config: pytest.Config) -> None:
    for line in _MARKERS:
        config.addinivalue_line("markers", line)
    fails, warns, patches = (config.getoption(name) or config.getini(name) for name in _FLAGS)
    if (fails or warns) and not _is_in_rank(config):
        if sys.platform != "linux":
            raise pytest.UsageError("--fail-on-leak and --warn-on-leak work only on Linux")
        from ._pytest.leak_check import LeakCheck

        config.pluginmanager.register(LeakCheck(config, not warns), "nccl_spawn-leak-check")
    if patches:
        from ._api.torch_patch import patch_torch

        patch_torch()


def _names_the_marker(path: Path) -> bool:
    import ast

    try:
        source = path.read_bytes()
        nodes = ast.walk(ast.parse(source)) if b"mark.nccl_spawn" in source else ()
    except (OSError, SyntaxError, ValueError):  # pytest will say so
        return False
    return any(isinstance(node, ast.Attribute) and node.attr == "nccl_spawn" for node in nodes)


def _forks(config: pytest.Config) -> "Forks":
    from ._pytest.forks import Forks

    if _FORKS not in config.stash:
        config.stash[_FORKS] = Forks()
        config.add_cleanup(config.stash[_FORKS].close)
    return config.stash[_FORKS]


def pytest_collectstart(collector: pytest.Collector) -> None:
    config = collector.config
    is_due = sys.platform == "linux" and not (config.option.collectonly or _FORKS in config.stash)
    is_due = is_due and isinstance(collector, pytest.Module) and not _is_in_rank(config)
    if is_due and _names_the_marker(collector.path):
        _forks(config).start_early()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if metafunc.definition.get_closest_marker("nccl_spawn"):
        from ._pytest.marker import parametrize_sizes

        parametrize_sizes(metafunc)


def pytest_collection_finish(session: pytest.Session) -> None:
    functions = (item for item in session.items if isinstance(item, pytest.Function))
    marked: list[pytest.Item] = [
        item for item in functions if item.get_closest_marker("nccl_spawn")
    ]
    if not marked and _FORKS in session.config.stash:
        _forks(session.config).close()
    if not marked or _is_in_rank(session.config):
        return
    if sys.platform != "linux":
        for item in marked:
            item.add_marker(pytest.mark.skip("the marker nccl_spawn works only on Linux"))
        return
    from ._pytest.marked_tests import MarkedTests

    session.config.pluginmanager.register(
        MarkedTests(session.config, marked, _forks(session.config))
    )
