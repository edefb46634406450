"""The working part of the pytest plugin.

pytest's own process carries a marker, which its children inherit. The marker has two values: one
while a test runs, and one while a fixture of wider scope is set up.
"""

import gc
import multiprocessing.process
import os
import resource
import subprocess
import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import psutil
import pytest

from .._report import last_screen
from .._system.guardian import Guardian
from .._system.process import Process
from .._system.sweep import Leftover, is_cleaner, sweep
from .._system.tree import Marker, Tree


def _is_pythons_helper(process: Process) -> bool:
    if is_cleaner(process):
        return True
    try:  # a fork server's children have its command line, but are not pytest's own children
        own_child = psutil.Process(process.pid).ppid() == psutil.Process().pid
    except psutil.Error:
        return False
    return own_child and "multiprocessing.forkserver import main" in " ".join(process.argv())


def _pids_held_by(values: list[Any]) -> set[int]:
    """Processes that these objects refer to: a pool starts workers when a test first uses it."""
    pids = set()
    for _ in range(5):
        values = [each for each in values if not isinstance(each, type | ModuleType | FunctionType)]
        for each in values:
            if issubclass(type(each), subprocess.Popen | multiprocessing.process.BaseProcess):
                pids.add(getattr(getattr(each, "_popen", each), "pid", 0))
        values = gc.get_referents(*values)[:20_000]
    return pids


class LeakCheck:
    def __init__(self) -> None:
        self._guardian = Guardian(watchdogs=False, span=2)
        limit, value, _ = self._guardian.marker
        self._shared, self._tests = Marker(limit, value), Marker(limit, value + 1)
        self._original = resource.getrlimit(limit)
        self._fixtures: set[Any] = set()
        if warning := self._guardian.confirm():
            print(f"nccl_spawn: warning: {warning}", file=sys.stderr)
        self._shared.apply()

    @contextmanager
    def _marking(self, marker: Marker) -> Iterator[None]:
        before = resource.getrlimit(marker.limit)
        marker.apply()
        try:
            yield
        finally:
            resource.setrlimit(marker.limit, before)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        with self._marking(self._tests):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        self._fixtures.add(fixturedef)
        with self._marking(self._shared):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, object, object]:
        try:
            result = yield
        finally:
            leaks = self._end_leaks()
        if leaks:
            pytest.fail(
                f"the test left processes behind:{last_screen.processes(leaks)}", pytrace=False
            )
        return result

    def _end_leaks(self) -> tuple[Leftover, ...]:
        tree = Tree(self._tests, os.getsid(0))
        if not tree.members():
            return ()
        cached = [each.cached_result[0] for each in self._fixtures if each.cached_result]
        owners = _pids_held_by(cached)

        def is_kept(process: Process) -> bool:
            try:
                line = [process.pid, *(each.pid for each in psutil.Process(process.pid).parents())]
            except psutil.Error:
                return False
            return _is_pythons_helper(process) or not owners.isdisjoint(line)

        return sweep(tree, is_kept).leftovers

    def pytest_unconfigure(self) -> None:
        resource.setrlimit(self._shared.limit, self._original)
        leaks = self._guardian.sweep_and_dismiss(_is_pythons_helper).leftovers
        if leaks:
            listed = last_screen.processes(leaks)
            print(
                f"nccl_spawn: ended what fixtures or imports left behind:{listed}", file=sys.stderr
            )
