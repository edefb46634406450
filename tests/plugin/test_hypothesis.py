"""Hypothesis under the marker."""

from collections import defaultdict

SUITE = """
    import time, events, pytest, torch, torch.distributed as dist
    from hypothesis import assume, given, settings, strategies as st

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

    @given(sizes)
    def test_one_rank_fails(size):
        reduce("fails", size)
        assert dist.get_rank() == 0 or size < 37

    @given(sizes)
    def test_one_rank_fails_before_the_collective(size):
        assert dist.get_rank() == 0, "too early"
        dist.barrier()
"""


def test_all_ranks_draw_the_same_examples_and_shrink_a_failure_together(run_pytest):
    job = run_pytest(SUITE, "-W", "error::hypothesis.errors.HypothesisWarning", env={"CI": None})
    assert job.end() == 1, job
    assert "2 failed, 5 passed" in job.out, job
    drawn = defaultdict(lambda: ([], []))
    for each in job.events("drew"):
        drawn[each["test"]][each["by"]].append(each["size"])
    assert [name for name, (first, second) in drawn.items() if first != second] == []
    assert len(drawn) == 6 and drawn["passes"] != drawn["inner"]
    assert "rank 1: assert (1 == 0 or 37 < 37)" in job.out, job.out
    assert "PeerFailed" not in job.out
    assert "rank 1: AssertionError: too early" in job.out and "Flaky" not in job.out
