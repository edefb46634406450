"""Runs the tests marked `nccl_spawn` in ranks. In pytest's own process they have no fixtures."""

import os
import pickle
import re
import sys
import warnings
from collections.abc import Generator
from contextlib import suppress
from functools import cached_property, partial, update_wrapper
from typing import Any

import pytest
from _pytest.skipping import xfailed_key

from .._api.warm import Warm
from .._report import last_screen
from .._system.errors import UsageError
from . import marker, one_result
from .forks import Forks
from .leak_check import LEFTOVERS
from .trial_job import run_trial
from .trials import Invocation, Trial, names_of

_ECHO = re.compile(r"(?m)^.*DEBUG.* c10d-NullHandler.*\n?")  # torch logs each failed collective
_RESULT = pytest.StashKey[Any]()


def _invocation(config: Any, items: list[pytest.Item]) -> Invocation:
    arguments = list(map(str, config.invocation_params.args))
    end = arguments.index("--") if "--" in arguments else len(arguments)
    # pytest acts on these two while it reads its command line. pytest-cov would erase its data.
    arguments.insert(end, "--capture=no")
    arguments[:0] = ["--no-cov"] * config.pluginmanager.has_plugin("_cov")
    options = {}
    for name, value in vars(config.option).items():
        with suppress(Exception):
            options[name] = pickle.dumps(value)
    return Invocation(
        config.invocation_params.dir,
        arguments,
        options,
        getattr(config, "workerinput", None),
        config._tmp_path_factory.getbasetemp(),
        list(dict.fromkeys(str(item.path) for item in items)),
    )


def _coverage() -> object:
    module: Any = sys.modules.get("coverage")
    measuring = hasattr(module, "Coverage") and module.Coverage.current()
    return measuring.config if measuring else None


class MarkedTests:
    def __init__(self, config: pytest.Config, items: list[pytest.Item], forks: Forks) -> None:
        self._config: Any = config
        self._items, self._forks = items, forks
        forks.end_of_collection()
        self._has_begun = False
        for item in items:
            vars(item).update(setup=partial(self._check, item), teardown=lambda: None)
            vars(item).update(runtest=partial(self._run, item), fixturenames=[])
            item.stash[_RESULT] = None
            test: Any = getattr(item, "function", None)
            if getattr(test, "is_hypothesis_test", False):  # its plugin would set up the fixtures
                vars(item)["_obj"] = update_wrapper(lambda: None, test, updated=())

    @cached_property
    def _invocation(self) -> Invocation:
        return _invocation(self._config, self._items)

    def _check(self, item: pytest.Item) -> None:
        try:
            marker.read(item)
        except (UsageError, TypeError) as error:
            raise pytest.fail.Exception(f"bad marker nccl_spawn: {error}", False) from None

    def _warm_process(self) -> Warm:
        def warn(text: str) -> None:
            warning = pytest.PytestWarning(f"nccl_spawn: {text}")
            self._warn("", warnings.WarningMessage(warning, type(warning), __file__, 0))

        return self._forks.ready(lambda: self._invocation, warn)

    def _run(self, item: pytest.Item) -> None:
        asked, folders = marker.read(item), self._config._tmp_path_factory
        trial = Trial(
            self._invocation._replace(files=[str(item.path)]),
            names_of(item),
            asked.backend,
            folders.mktemp(re.sub(r"\W", "_", item.name)[:30]),
            folders.mktemp("nccl_spawn"),
            self._config.getoption("capture", "no") != "no",
            _coverage(),
            int.from_bytes(os.urandom(8), "big"),
        )
        try:
            outcome, transcript = run_trial(trial, asked, self._warm_process())
        except pytest.fail.Exception as error:  # pytest-timeout's
            places = one_result.places(self._carry_over(item, trial, asked.nprocs))
            raise pytest.fail.Exception(f"{error}{places}", False) from None
        reports = self._carry_over(item, trial, asked.nprocs)
        item.stash[LEFTOVERS] = outcome.leftovers
        if outcome.leftovers:
            listed = last_screen.processes(outcome.leftovers)
            print(f"nccl_spawn: warning: ended what the test left behind:{listed}", file=sys.stderr)
        chosen = item.stash[_RESULT] = one_result.choose(reports, outcome)
        if chosen is None:
            pytest.fail(one_result.account(reports, outcome, str(transcript)), pytrace=False)
        if chosen.failed:
            pytest.fail(chosen.longreprtext, pytrace=False)

    def _carry_over(self, item: pytest.Item, trial: Trial, nprocs: int) -> list[Any]:
        """Output, warnings and properties. Returns the ranks' reports."""
        reports = one_result.reports_of(trial, nprocs)
        warned: list[dict[str, Any]] = []
        for rank in range(nprocs):
            for stream in ("stdout", "stderr"):
                item.add_report_section(f"rank {rank}", stream, trial.text(rank, stream))
            for last in [each for each in reports if each.rank == rank][-1:]:
                logs = (text for title, text in last.sections if title.startswith("Captured log"))
                item.add_report_section(f"rank {rank}", "log", _ECHO.sub("", "\n".join(logs)))
                properties = map(tuple, last.user_properties)
                item.user_properties += [p for p in properties if p not in item.user_properties]
            warned += [each for each in trial.records(rank, "warnings") if each not in warned]
        for each in warned:
            module, name = each["kind"]
            kind = getattr(sys.modules.get(module), name, None)
            text = each["text"] if kind else f"{name}: {each['text']}"
            self._warn(item.nodeid, warnings.WarningMessage(text, kind or Warning, *each["place"]))
        return reports

    def _warn(self, nodeid: str, message: warnings.WarningMessage) -> None:
        """Not warnings.warn: the filters have been applied in the rank."""
        self._config.hook.pytest_warning_recorded.call_historic(
            kwargs={
                "warning_message": message,
                "when": "runtest",
                "nodeid": nodeid,
                "location": None,
            }
        )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self) -> Generator[None, object, object]:
        """The fork server runs the hooks of a session's start, which may clear a test's output."""
        if not self._has_begun:
            self._has_begun = True
            with suppress(UsageError, OSError):  # each marked test will fail with it
                self._warm_process()
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        if _RESULT in item.stash:  # the ranks have applied its xfail, which excuses nothing else
            item.stash[xfailed_key] = None
        if chosen := item.stash.get(_RESULT, None):
            item.stash[_RESULT] = None
            report.outcome, report.longrepr = chosen.outcome, chosen.longrepr
            vars(report).pop("wasxfail", None)
            if hasattr(chosen, "wasxfail"):
                report.wasxfail = chosen.wasxfail
            if chosen.failed and chosen.when == "setup":
                report.when = "setup"  # an error, as a fixture's is in any other test
        return report

    def pytest_sessionfinish(self) -> None:
        self._forks.close()
