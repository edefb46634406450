"""--fail-on-leak and --warn-on-leak. pytest's process has a marker, which children inherit."""

import atexit
import inspect
import io
import os
import resource
import stat
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from json import dumps, loads  # as they are before a test mocks them
from multiprocessing import util
from typing import Any

import pytest

from .._report import last_screen
from .._system.descriptors import anonymous_file
from .._system.guardian import Guardian
from .._system.sweep import Leftover
from .._system.tree import Marker, Tree
from .suspects import Leaks, Origin, Suspects, is_helper

LEFTOVERS = pytest.StashKey[tuple[Leftover, ...]]()  # of a marked test's job, already ended
_FOR_WORKERS = "nccl_spawn_leaks"


class _AfterExitHandlers:
    """atexit lets go of its handlers' arguments when it has run them all, whatever their order."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work, self._pid = work, os.getpid()
        atexit.register(id, self)

    def __del__(self) -> None:
        if os.getpid() == self._pid:
            self._work()


def _text(origin: Origin, processes: tuple[Leftover, ...]) -> str:
    who = f"its fixture {origin.fixture!r}" if origin.fixture else "the test"
    who = who if origin.nodeid else "an import or a hook"
    return f"{who} left processes behind:{last_screen.processes(processes)}"


def _origin(item: pytest.Item, fixture: str = "") -> Origin:
    return Origin(item.nodeid, item.location, fixture, bool(item.get_closest_marker("allow_leaks")))


def _may_own(fixture: Any) -> bool:
    """Whether it gave the test something, as a factory does, or has a teardown that comes soon."""
    if not fixture.cached_result:
        return False
    if fixture.scope in ("class", "module") and inspect.isgeneratorfunction(fixture.func):
        return True
    is_pytests = fixture.func.__module__.startswith("_pytest.")
    return fixture.cached_result[0] is not None and not is_pytests


def _close_pipes() -> None:
    """As the end of this process is about to. Many a helper waits for just that."""
    with open(os.devnull, "r+b") as null:
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if fd > 2 and stat.S_ISFIFO(os.fstat(fd).st_mode):
                    os.dup2(null.fileno(), fd)


class LeakCheck:
    def __init__(self, config: pytest.Config, fails: bool) -> None:
        self._config, self._fails = config, fails
        self._guardian = Guardian(watchdogs=False) if fails else None
        self._marker = self._guardian.marker if self._guardian else Marker.new()
        if warning := self._guardian and self._guardian.confirm():
            print(f"nccl_spawn: warning: {warning}", file=sys.stderr)
        self._original = resource.getrlimit(self._marker.limit)
        self._marker.apply()
        tree = Tree(self._marker, os.getsid(0))
        self._suspects = Suspects(tree, config.getini("allowed_leaks"), ends_leaks=fails)
        self._session: pytest.Session | None = None
        self._item: pytest.Item | None = None
        self._fixtures: set[Any] = set()
        self._has_told = False
        self._unlogged: list[tuple[pytest.TestReport, Leaks]] = []
        # What is found after its test's last report. xdist's workers write to the controller's.
        self._is_worker = hasattr(config, "workerinput")
        given = getattr(config, "workerinput", {}).get(_FOR_WORKERS)
        self._late = given or f"/proc/{os.getpid()}/fd/{anonymous_file()}"

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_FOR_WORKERS] = self._late

    def _put_off(self, leaks: Leaks) -> None:
        for origin, processes in leaks.items():
            with io.FileIO(self._late, "a") as file:  # `open` may be a mock too
                file.write(f"{dumps([*origin[:2], _text(origin, processes)])}\n".encode())

    def _take_late(self) -> list[Any]:
        if self._is_worker:
            return []
        with io.FileIO(self._late, "r+") as file:
            late = [loads(line) for line in file.read().splitlines()]
            file.truncate(0)
        return late

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        self._suspects.note(Origin())
        try:
            return (yield)
        finally:
            if self._item and not session._setupstate.stack:  # else Ctrl-C has left fixtures up
                self._put_off(self._suspects.unowned())
            for nodeid, location, text in self._take_late() if self._fails else ():
                report = pytest.TestReport(nodeid, tuple(location), {}, "failed", text, "teardown")
                self._config.hook.pytest_runtest_logreport(report=report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._item = item

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Generator[None, object, object]:
        if fixturedef.scope == "function" or self._item is None:
            return (yield)
        self._suspects.note(_origin(self._item), self._keepers(self._item))
        self._fixtures.add(fixturedef)
        try:
            return (yield)
        finally:
            self._suspects.note(_origin(self._item, fixturedef.argname), (fixturedef,))

    def _keepers(self, item: Any) -> tuple[Any, ...]:
        used = getattr(getattr(item, "_request", None), "_fixture_defs", {}).values()
        return tuple(each for each in self._fixtures.intersection(used) if _may_own(each))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Here and not in the teardown, whose error an xfail would excuse."""
        report = yield
        if report.when != "teardown":
            return report
        origin = _origin(item)
        self._suspects.note(origin, self._keepers(item))
        leaks = self._suspects.dropped()
        swept = () if origin.is_exempt else item.stash.get(LEFTOVERS, ())
        if swept := tuple(each for each in swept if not self._suspects.is_allowed(each.command)):
            leaks[origin] = leaks.get(origin, ()) + swept
        if self._fails and origin in leaks and not report.failed:
            self._unlogged.append((report, {origin: leaks[origin]}))
            report.outcome, report.longrepr = "failed", _text(origin, leaks.pop(origin))
            vars(report).pop("wasxfail", None)
        self._put_off(leaks)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            self._unlogged = [each for each in self._unlogged if each[0] is not report]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        """A plugin that runs the test again takes the failure out of its report."""
        try:
            return (yield)
        finally:
            while self._unlogged:
                self._put_off(self._unlogged.pop()[1])

    def pytest_unconfigure(self) -> None:
        resource.setrlimit(self._marker.limit, self._original)
        if self._suspects.are_gone():
            if self._finish() and self._session:
                self._session.exitstatus = pytest.ExitCode.TESTS_FAILED
            return
        # Pools and the like are ended by exit handlers, which run after pytest has returned.
        self._tell_late()
        util.Finalize(None, self._before_the_joins, exitpriority=0)
        _AfterExitHandlers(self._at_exit)

    def _before_the_joins(self) -> None:
        util._run_finalizers(0)  # type: ignore[attr-defined]  # such as a Manager's
        self._put_off(self._suspects.awaited())

    def _at_exit(self) -> None:
        if not self._suspects.are_gone():
            _close_pipes()
            self._put_off(self._suspects.remaining())
        if self._finish():
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(pytest.ExitCode.TESTS_FAILED)

    def _finish(self) -> bool:
        """Whether a run that has passed so far must now fail."""
        if self._guardian:
            self._guardian.sweep_and_dismiss(is_helper)
        self._tell_late()
        has_passed = self._session is not None and self._session.exitstatus == pytest.ExitCode.OK
        return self._has_told and self._fails and has_passed

    def _tell_late(self) -> None:
        for nodeid, _, text in self._take_late():
            self._has_told = True
            word = "error" if self._fails else "warning"
            print(
                f"nccl_spawn: {word}: {nodeid}{': ' * bool(nodeid)}{text}",
                file=sys.stderr,
                flush=True,
            )
