"""`pytest --fail-on-leak`. Until that is asked for, this only declares the option."""

import sys

import pytest

_HELP = "fail a test that leaves a process behind, and end that process"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("nccl_spawn").addoption("--fail-on-leak", action="store_true", help=_HELP)
    parser.addini("fail_on_leak", _HELP, type="bool", default=False)


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("fail_on_leak") or config.getini("fail_on_leak"):
        if sys.platform != "linux":
            raise pytest.UsageError("--fail-on-leak works only on Linux")
        from ._pytest.leak_check import LeakCheck

        config.pluginmanager.register(LeakCheck(), "nccl_spawn-leak-check")
