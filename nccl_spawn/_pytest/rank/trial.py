"""Runs one marked test, with its fixtures, in a rank."""

import atexit
import multiprocessing
import os
import sys
import traceback
import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from ..._protocol import frames
from ..._protocol.messages import Frame
from ..._rank import current, failures, life
from ..._rank.patches import loop_watch
from ..._system.pristine import time
from ..trials import Trial
from . import collection
from .group import Group
from .patches import same_examples


def main(rank: int, trial: Trial) -> None:
    if trial.captures:
        for fd, kind in enumerate(["stdout", "stderr"], 1):
            with open(trial.file(rank, kind), "ab") as file:
                os.dup2(file.fileno(), fd)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    if trial.coverage:
        _measure(trial.coverage)
    # A test's own children start as they would in pytest's process, not as the rank did.
    multiprocessing.set_start_method(None, force=True)
    tests = collection.collected or collection.Collection(trial.invocation)
    multiprocessing.set_start_method(tests.start_method, force=True)
    item, tests.shared_path = tests.item(trial.names), trial.tmp_path
    assert current.rank is not None
    # A stop must not land in pytest's own code, and lose a report, nor cut a teardown short.
    current.rank.pending.shielded = True
    current.rank.exits_as_script = True  # as pytest does, which ends a pool that a test has kept
    if getattr(getattr(item, "obj", None), "is_hypothesis_test", False):
        same_examples.freeze_constants()
    item.config.pluginmanager.register(runner := _Runner(current.rank, trial))
    try:
        item.config.hook.pytest_runtest_protocol(item=item, nextitem=None)
    finally:  # after Ctrl-C, pytest leaves this to the end of its session
        item.session._setupstate.teardown_exact(None)
    if runner.error:
        raise runner.error
    runner.leave_group()


def _measure(configuration: Any) -> None:
    import coverage

    if coverage.Coverage.current():  # its own settings have reached this process
        return
    measuring = coverage.Coverage(config_file=False, data_suffix=True)
    configuration.disable_warnings += ["no-data-collected", "module-not-imported"]
    configuration.disable_warnings += ["module-not-measured"]
    measuring.config = configuration
    measuring.start()
    atexit.register(measuring.save)
    atexit.register(measuring.stop)


def _where(error: BaseException) -> str:
    steps = traceback.walk_tb(error.__traceback__)
    return frames.where([Frame(frame.f_code.co_filename, line, "") for frame, line in steps])


def _names_its_error(item: pytest.Item) -> bool:
    return any(mark.kwargs.get("raises") for mark in item.iter_markers("xfail"))


class _Runner:
    def __init__(self, me: current.CurrentRank, trial: Trial) -> None:
        self._me, self._rank, self._trial = me, me.spec.rank, trial
        self.error: BaseException | None = None
        self._group: Group | None = None

    def leave_group(self) -> None:
        if self._group:
            self._group.leave()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> bool:
        """In place of other plugins': a test is run again by all of its ranks, or by none."""
        runtestprotocol(item, nextitem=None)
        return True

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self) -> bool:
        return True  # pytest's own process keeps the time

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self) -> Generator[None, None, None]:
        with self._interruptible():
            if self._trial.backend:
                self._group = Group(self._trial.backend, self._rank)
            yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        with self._interruptible():
            same_examples.install(item, self._trial.seed)
            yield

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        try:
            self._me.pending.shielded = False
            self._me.pending.deliver()
            yield
        finally:
            self._me.pending.shielded = True
            loop_watch.uninstall()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        at, report = time.monotonic(), (yield)
        error, me = call.excinfo and call.excinfo.value, self._me
        report.at, report.echo = at, None
        is_skip = isinstance(error, pytest.skip.Exception | pytest.xfail.Exception)
        if isinstance(error, BaseException) and not is_skip:
            stopped = any(map(me.pending.is_ours, failures.chain(error)))
            report.echo = (
                "stop" if stopped else "peer" if failures.is_communication(error) else None
            )
            report.where = _where(error)
            if not (report.echo or report.failed) and _names_its_error(item):
                return report  # as after a skip, the peers go on: they may fail in another way
            if self.error is None and not stopped:
                life.fail_now(me, error)  # a teardown may wait for the peers
            self.error = self.error or error
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        subtest = report.head_line if hasattr(report, "context") else None
        if not subtest or hasattr(report, "where"):  # a subtest's skip is not the test's
            self._trial.record(self._rank, "reports", subtest=subtest, **report._to_json())

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        if when == "runtest":
            said, kind = warning_message, warning_message.category
            self._trial.record(
                self._rank,
                "warnings",
                text=str(said.message),
                kind=[kind.__module__, kind.__qualname__],
                place=[said.filename, said.lineno],
            )
