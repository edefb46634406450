"""A second pytest, which collects the marked tests and never ends its session.

So it writes no cache and no report. It lives in the fork server, or, if the collection has made a
fork unsafe, in each rank.

pytest_configure and pytest_sessionstart run here too, but not pytest_sessionfinish. A plugin can
tell by `config.pluginmanager.has_plugin("nccl_spawn-rank")`.
"""

import multiprocessing
import os
import pickle
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest
from _pytest.config import _prepareconfig

from ..trials import IN_RANK, Invocation, names_of
from .patches import collected_state

# These are the business of the user's own pytest.
_OPTIONS = {
    **dict.fromkeys(["cacheclear", "lf", "stepwise", "stepwise_skip", "stepwise_reset"], False),
    **dict.fromkeys(["usepdb", "trace", "setupshow", "loadgroup"], False),
    **dict.fromkeys(["xmlpath", "htmlpath", "report_log", "pastebin", "numprocesses"], None),
    **{"capture": "no", "dist": "no", "log_file": os.devnull, "maxfail": 0},
}


class Collection:
    def __init__(self, invocation: Invocation) -> None:
        self._invocation = invocation
        self._items: list[pytest.Item] = []
        self._errors: list[str] = []
        self.shared_path = Path()
        folder = os.getcwd()
        try:
            os.chdir(invocation.folder)
            self._collect()
        except (Exception, pytest.skip.Exception):
            self._errors.append(traceback.format_exc())
        os.chdir(folder)
        self._by_names = {names_of(item): item for item in self._items}
        self.start_method = multiprocessing.get_start_method(allow_none=True)

    def _collect(self) -> None:
        config: Any = _prepareconfig(self._invocation.arguments)
        config.pluginmanager.register(self, IN_RANK)
        for name, value in self._invocation.options.items():
            with suppress(Exception):  # then it stays as the command line has set it
                setattr(config.option, name, pickle.loads(value))
        vars(config.option).update(_OPTIONS)
        if config.pluginmanager.has_plugin("rerunfailures"):  # it would start a thread
            config.pluginmanager.unregister(name="rerunfailures")
            config.addinivalue_line("markers", "flaky")
        config._do_configure()
        config._tmp_path_factory._basetemp = self._invocation.basetemp
        if config.pluginmanager.has_plugin("terminalreporter"):
            config.get_terminal_writer()._file = open(os.devnull, "w")  # noqa: SIM115
        session = pytest.Session.from_config(config)
        config.hook.pytest_sessionstart(session=session)
        if self._invocation.worker:  # only now: plugins would take this for a worker of xdist's
            config.workerinput = self._invocation.worker
        session.perform_collect(self._invocation.files)

    def item(self, names: tuple[str, ...]) -> pytest.Item:
        if names not in self._by_names:
            why = "\n".join(self._errors) or "Its id must be the same each time it is collected."
            raise LookupError(f"the ranks' own collection did not find {names[-1]}. {why}")
        return self._by_names[names]

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._items.append(item)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._errors.append(report.longreprtext)

    @pytest.fixture
    def tmp_path(self) -> Path:
        return self.shared_path


collected: Collection | None = None


def warm_up(invocation: Invocation) -> Callable[[], None]:
    global collected
    with collected_state.watching() as in_new_rank:
        collected = Collection(invocation)
    return in_new_rank
