"""What a distributed test costs, beside torch's test classes, and what run(preload=) saves."""

import json
import sys
import tempfile
import textwrap
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from common import heading, job, row, spread

HEAD = """
    import pytest, torch, torch.distributed as dist

    def check(self):
        dist.all_reduce(total := torch.ones(1))
        assert total == 2
"""
SUITES = {
    "marker": """
    @pytest.mark.nccl_spawn(nprocs=2)
    class TestSum:
        body = check
    """,
    "MultiProcessTestCase": """
    from torch.testing._internal import common_distributed

    class TestSum(common_distributed.MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def body(self):
            store = dist.FileStore(self.file_name, 2)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=2)
            check(self)
            dist.destroy_process_group()
    """,
    "MultiProcContinuousTest": """
    from torch.testing._internal import common_distributed

    class TestSum(common_distributed.MultiProcContinuousTest):
        world_size = 2
        backend_str = classmethod(lambda cls: "gloo")
        body = check
    """,
}
TAIL = """
    for number in range({}):
        setattr(TestSum, f"test_{{number}}", lambda self: self.body())
"""
CALLS = """
    import json, time, nccl_spawn

    def work(rank):
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))

    def seconds(preload):
        began = time.monotonic()
        nccl_spawn.run(work, nprocs=2, preload=preload)
        return time.monotonic() - began

    seconds(["torch"])
    print(json.dumps([(seconds(["torch"]), seconds([])) for _ in range({})]))
"""


def suite(name, count):
    """The seconds of each test, and those from the launch until the last process is gone."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "test_sum.py")
        path.write_text(textwrap.dedent(HEAD + SUITES[name] + TAIL.format(count)))
        with job([sys.executable, "-m", "pytest", "-q", path, "--junitxml=junit.xml"]) as started:
            assert started.end(3600) == 0, started
            cases = ElementTree.parse(started.folder / "junit.xml").iter("testcase")
            times = [float(case.get("time")) for case in cases]
            assert len(times) == count and f"{count} passed" in started.out
            return times, started.emptied_at - started.began


def main(rounds, count=100):
    def compare(measure, ours, peer, theirs, goal):
        row(
            measure,
            spread(ours),
            peer,
            spread(theirs),
            f"{median(ours) / median(theirs):.3f}",
            goal,
        )

    heading("Measure", "Ours", "Peer", "Peer's", "Ratio", "Goal")
    ours, kept, fresh = [], [], []
    for _ in range(rounds):
        ours.append(suite("marker", count))
        kept.append(suite("MultiProcContinuousTest", count))
        fresh += suite("MultiProcessTestCase", 5)[0]
    times = [each for own, _ in ours for each in own]
    compare("A two-rank test (s)", times, "MultiProcessTestCase", fresh, 0.022)
    our_whole, their_whole = ([whole for _, whole in each] for each in (ours, kept))
    compare(
        f"{count} tests, with start-up (s)", our_whole, "MultiProcContinuousTest", their_whole, 1.5
    )
    with job([sys.executable, "-c", textwrap.dedent(CALLS.format(rounds))]) as started:
        assert started.end(600) == 0, started
        warm, cold = zip(*json.loads(started.out), strict=True)
    compare('A repeated run(preload=["torch"]) (s)', warm, "a cold run", cold, 0.25)
