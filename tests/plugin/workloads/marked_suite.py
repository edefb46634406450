"""Marked tests with every kind of ending. test_marker.py runs them, and expects what names say."""

import atexit
import ctypes
import logging
import os
import random
import subprocess
import tempfile
import time
import unittest
import warnings
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import events

pytestmark = pytest.mark.nccl_spawn(nprocs=2)
FOLDER = tempfile.TemporaryDirectory()
POOLS = []
atexit.register(events.emit, "module's exit handler")
random.seed(7)
state = []
SOURCE = open(__file__, "rb", buffering=0)  # noqa: SIM115
SOURCE.seek(3)


def gathered(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    return values


@pytest.fixture(scope="session")
def wide():
    events.emit("wide fixture", rank=dist.get_rank())


@pytest.fixture
def synchronises():
    yield
    try:
        dist.barrier()
    finally:
        events.emit("torn down")


@pytest.mark.nccl_spawn(nprocs=[1, 3])
@pytest.mark.parametrize("term", [1, 2])
def test_passed_at_each_size(term, request):
    dist.all_reduce(total := torch.tensor([term]))
    assert total == term * dist.get_world_size()
    assert f"nprocs={dist.get_world_size()}" in request.node.name


@pytest.mark.parametrize("round", [0, 1])
def test_passed_with_no_state_from_before(round, wide, tmp_path):
    assert (state, os.environ.get("LEFT"), os.listdir(FOLDER.name)) == ([], None, [])
    assert SOURCE.read(6) == b"Marked"
    state.append(round)
    os.environ["LEFT"] = "over"
    assert gathered(tmp_path) == [tmp_path] * 2 and not list(tmp_path.iterdir())
    assert len(set(gathered(torch.rand(1).item()))) == 2
    assert random.random() == random.Random(7).random()
    (tmp_path / str(dist.get_rank())).touch()
    atexit.register(events.emit, "test's exit handler")


@pytest.mark.nccl_spawn(backend=None)
def test_passed_with_no_group():
    assert not dist.is_initialized() and os.environ["WORLD_SIZE"] == "2"


def test_passed_with_a_warning_and_a_property(record_property, capsys):
    warnings.warn("mind the gap", DeprecationWarning, stacklevel=1)
    record_property("loss", 0.5)
    print("mine")
    assert capsys.readouterr().out == "mine\n"


def test_passed_with_a_loader_over_a_local_class():
    class Rows(list):
        pass

    assert len(list(torch.utils.data.DataLoader(Rows([1, 2]), num_workers=1))) == 2


def test_failed_by_an_assertion():
    print(f"said by {dist.get_rank()}")
    logging.warning("logged")
    dist.barrier()
    assert [1, dist.get_rank()] == [1, 0]
    dist.barrier()


def test_failed_while_its_teardown_waits_for_a_busy_peer(synchronises):
    dist.barrier()
    assert dist.get_rank() == 0
    events.idle()


def test_failed_by_a_crash():
    if dist.get_rank():
        print("last words")
        ctypes.string_at(0)
    dist.barrier()


def test_failed_by_os_exit():
    if dist.get_rank():
        os._exit(0)


def test_failed_by_sys_exit():
    raise SystemExit(0)


def test_failed_by_a_deadlock():
    if dist.get_rank():
        dist.barrier()
    else:
        dist.recv(torch.ones(1), 1)


def test_failed_by_leaving_early():
    if dist.get_rank():
        dist.barrier()


@pytest.mark.nccl_spawn(timeout=0.5)
def test_failed_by_its_timeout():
    events.idle()


def test_failed_although_a_peer_skips():
    if dist.get_rank() == 0:
        events.emit("skips")
        pytest.skip("too early")
    events.wait_for("skips")
    time.sleep(0.5)
    raise ValueError("later")


def test_failed_by_a_crash_although_a_peer_skips():
    if dist.get_rank() == 0:
        pytest.skip("too early")
    os.abort()


@pytest.mark.filterwarnings("error::UserWarning")
def test_failed_by_a_warning():
    warnings.warn("fatal", stacklevel=1)


@pytest.mark.xfail(strict=True)
def test_failed_by_passing():
    pass


def test_skipped_on_one_rank():
    if dist.get_rank():
        pytest.skip("not here")
    dist.barrier()


@pytest.mark.nccl_spawn(backend="nccl")
def test_skipped_for_want_of_gpus():
    raise AssertionError


@pytest.mark.xfail(strict=True)
def test_xfailed_on_one_rank():
    assert dist.get_rank()


@pytest.mark.xfail(raises=KeyError)
def test_xfailed_on_one_rank_by_the_named_error():
    if dist.get_rank():
        raise KeyError
    dist.barrier()


@pytest.mark.xfail(raises=KeyError)
def test_failed_although_a_peer_raises_the_named_error():
    if dist.get_rank() == 0:
        events.emit("raises")
        raise KeyError
    events.wait_for("raises")
    time.sleep(0.5)
    raise ValueError("later")


@pytest.mark.xfail
def test_failed_by_a_crash_although_expected_to_fail():
    os.abort()


def test_failed_by_a_teardown_that_waits_after_a_skip(request):
    request.addfinalizer(dist.barrier)
    if dist.get_rank():
        pytest.skip("not here")
    dist.recv(torch.ones(1), 1)


def test_xfailed_by_a_call():
    pytest.xfail("known")


@pytest.fixture
def broken():
    raise KeyError("fixture")


def test_error_of_a_fixture(broken):
    pass


@pytest.mark.xfail
@pytest.mark.nccl_spawn(nproc=2)
def test_error_of_a_mistyped_keyword():
    pass


@pytest.mark.nccl_spawn(nprocs=0)
def test_error_of_no_ranks():
    pass


@pytest.fixture
def mocks(monkeypatch):
    for name in ("builtins.open", "json.dumps", "pickle.dumps", "os.listdir"):
        monkeypatch.setattr(name, mock.MagicMock())


def test_passed_among_mocks(mocks):
    dist.barrier()


def test_failed_among_mocks(mocks):
    assert dist.get_rank() == 0
    dist.barrier()


@pytest.mark.nccl_spawn(timeout=40)
def test_passed_and_keeps_a_pool():
    POOLS.append(ProcessPoolExecutor(1))
    assert POOLS[0].submit(abs, -1).result() == 1


class TestCase(unittest.TestCase):
    def setUp(self):
        self.size = dist.get_world_size()

    def test_passed_as_a_method(self):
        self.assertEqual(self.size, 2)

    def test_failed_as_a_method(self):
        self.assertEqual(dist.get_rank(), 0)

    def test_passed_with_a_skipped_subtest(self):
        with self.subTest():
            self.skipTest("no GPU")

    def test_failed_by_leaving_early_after_a_skipped_subtest(self):
        self.test_passed_with_a_skipped_subtest()
        test_failed_by_leaving_early()

    def test_failed_in_two_subtests(self):
        for case in range(3):
            with self.subTest(case=case):
                self.assertFalse(case and dist.get_rank())


def test_passed_last_and_leaves_a_process():
    subprocess.run(["setsid", "-f", "sleep", "200"])
