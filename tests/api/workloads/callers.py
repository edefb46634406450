"""Callers of run() that check its results with torch."""

import linecache
import threading

import pytest
import torch
from torch.multiprocessing import ProcessRaisedException

import nccl_spawn


def the_ranks_own_exception_is_the_cause_where_it_can_be_pickled():
    def fail(rank, make):
        raise KeyError(make())

    with pytest.raises(ProcessRaisedException) as caught:
        nccl_spawn.run(fail, (lambda: "key",))
    assert repr(caught.value.__cause__) == "KeyError('key')"
    with pytest.raises(ProcessRaisedException, match="KeyError") as caught:
        nccl_spawn.run(fail, (lambda: threading.Lock(),))
    assert caught.value.__cause__ is None
    with pytest.raises(ProcessRaisedException, match="result cannot be pickled"):
        nccl_spawn.run(lambda rank: threading.Lock())


def captured_tensors_are_copies_and_arguments_and_shared_ones_are_shared():
    own, shared, passed = torch.zeros(4), torch.zeros(2).share_memory_(), torch.zeros(2)
    view, empty, model = own[2:], torch.zeros(0), torch.nn.Linear(1, 1, bias=False)
    reference, weight = model(torch.ones(1)), model.weight.item()

    def work(rank, argument, later):
        own.add_(rank + 1)
        model.weight.data.add_(1)
        shared[rank] = argument[rank] = 1
        return view.tolist(), argument is passed, reference.item(), empty.numel(), later().item()

    in_a_lambda = torch.zeros(1)
    results = nccl_spawn.run(work, (passed, lambda: in_a_lambda.add_(1)), nprocs=2)
    assert results == [([rank + 1] * 2, True, weight, 0, 1) for rank in range(2)]
    assert (own.sum(), model.weight.item(), own.is_shared()) == (0, weight, False)
    assert shared.tolist() == passed.tolist() == [1, 1]


def tensors_of_the_newer_types_go_there_and_back():
    for name in ("float8_e4m3fn", "uint16"):
        if hasattr(torch, name):
            _send_and_return(name)


def _send_and_return(name):
    plain = torch.arange(4).to(getattr(torch, name))[1:]
    tagged = plain.clone()
    tagged.scale = 2
    frozen = torch.nn.Parameter(plain.clone(), requires_grad=False)
    [back] = nccl_spawn.run(lambda rank: (plain, tagged, frozen))
    assert [(each.dtype, each.float().tolist()) for each in back] == [(plain.dtype, [1, 2, 3])] * 3
    assert (back[1].scale, type(back[2])) == (2, torch.nn.Parameter)


def a_cell_keeps_its_name_and_its_source():
    source, name, cell = "def fail(rank):\n    raise KeyError(rank + 41)\n", "<cell 7>", {}
    linecache.cache[name] = len(source), None, source.splitlines(True), name
    exec(compile(source, name, "exec"), cell)
    with pytest.raises(ProcessRaisedException, match=r'"<cell 7>", line 2.*\n.*rank \+ 41'):
        nccl_spawn.run(cell["fail"])
