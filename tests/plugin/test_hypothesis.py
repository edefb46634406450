"""Hypothesis under the marker."""

import re
from collections import defaultdict

SUITE = """
    import time, unittest, events, pytest, torch, torch.distributed as dist
    from hypothesis import assume, given, settings, stateful, strategies as st, target

    pytestmark = pytest.mark.nccl_spawn(nprocs=2)
    sizes = st.integers(1, 1000)
    few = settings(max_examples=20)

    def reduce(test, size):
        events.emit("drew", test=test, size=size, by=dist.get_rank())
        dist.all_reduce(torch.ones(size))

    @few
    @given(sizes)
    def test_passes(size):
        reduce("passes", size)

    def test_inner():
        few(given(sizes)(lambda size: reduce("inner", size)))()

    @settings(few, derandomize=True)
    @given(sizes)
    def test_derandomized(size):
        reduce("derandomized", size)

    @settings(max_examples=2)
    @given(sizes)
    def test_one_rank_is_slow(size):
        reduce("slow", size)
        time.sleep(0.3 * dist.get_rank())

    @few
    @given(sizes)
    def test_one_rank_rejects(size):
        reduce("rejects", size)
        assume(dist.get_rank() or size % 2)

    @pytest.fixture(scope="module")
    def own_rank():
        return dist.get_rank()

    @given(sizes)
    def test_one_rank_imports_and_scores(own_rank, size):
        reduce("imports", size)
        if own_rank == 0:
            import has_constants
            target(size)

    @given(st.data())
    def test_draws_depend_on_the_rank(data):
        data.draw(st.lists(sizes, min_size=dist.get_rank()))

    class TestInAClass(unittest.TestCase):
        @given(sizes)
        def test_fails(self, size):
            self.assertEqual(dist.get_rank(), 0)

    class Counter(stateful.RuleBasedStateMachine):
        count = 0

        @stateful.rule()
        def step(self):
            dist.barrier()
            self.count += 1
            assert dist.get_rank() == 0 or self.count < 3, "counted too far"

    TestCounter = Counter.TestCase

    @given(sizes)
    def test_one_rank_fails(size):
        reduce("fails", size)
        assert dist.get_rank() == 0 or size < 37

    @given(sizes)
    def test_one_rank_fails_before_the_collective(size):
        assert dist.get_rank() == 0, "too early"
        dist.barrier()
"""


def test_all_ranks_draw_the_same_examples_and_shrink_a_failure_together(run_pytest, write):
    write(f"NUMBERS = {list(range(101, 999, 7))}", "has_constants.py")
    job = run_pytest(SUITE, "-W", "error::hypothesis.errors.HypothesisWarning", env={"CI": None})
    assert job.end() == 1, job
    assert "5 failed, 6 passed" in job.out, job
    drawn = defaultdict(lambda: ([], []))
    for each in job.events("drew"):
        drawn[each["test"]][each["by"]].append(each["size"])
    assert [name for name, (first, second) in drawn.items() if first != second] == []
    assert len(drawn) == 7 and drawn["passes"] != drawn["inner"]
    assert "rank 1: assert (1 == 0 or 37 < 37)" in job.out, job.out
    assert "RuntimeError: the ranks have drawn different examples" in job.out
    assert "rank 1: AssertionError: 1 != 0" in job.out
    assert re.search("^FAILED .*runTest - .*rank 1.* counted too far", job.out, re.M)
    assert "PeerFailed" not in job.out
    assert "rank 1: AssertionError: too early" in job.out and "Flaky" not in job.out
