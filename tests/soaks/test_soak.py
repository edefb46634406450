"""A short soak, and proof that it can fail."""

from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL

import pytest

import soak_faults as soak
import soak_hangs
import soak_saves
from harness.marks import TORCH


def problems(seeds, env=None):
    with ThreadPoolExecutor(8) as pool:
        return list(filter(None, pool.map(lambda seed: soak.run(seed, env), seeds)))


@pytest.mark.long
def test_a_short_soak():
    assert problems(seed for seed in range(60) if soak.draw(seed).backend != "nccl") == []


@pytest.mark.parametrize("seed", [48, 218, 100120, 100178, 800383])
def test_seeds_that_once_failed(seed):
    assert soak.run(seed) is None


@pytest.mark.sim
@pytest.mark.long
def test_a_short_soak_on_simulated_nccl(sim):
    assert problems([0, 50, 100, 150, 250213], sim) == []


@pytest.mark.long
def test_it_finds_survivors_when_the_guardian_is_off(tmp_path, monkeypatch):
    def kills_the_launcher(scenario):
        facts = scenario.workload, scenario.phase, [fault[:2] for fault in scenario.faults]
        return facts == ("plain.has_children", "ready", [("launcher", SIGKILL)])

    seed = next(seed for seed in range(10_000) if kills_the_launcher(soak.draw(seed)))
    assert soak.run(seed) is None
    monkeypatch.setattr(soak, "HANG", 10)
    assert soak.run(seed, soak.without_guardian(tmp_path)).startswith("survivor")


def lost_or_wrong(seeds, sim=None):
    if TORCH < (2, 3):
        pytest.skip("needs async_save")
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda seed: soak_saves.run(seed, sim), seeds))
    assert any(counts["models written in the stop"] for _, counts in results)
    problems = [problem for problem, _ in results if problem]
    print(*problems, sep="\n")  # which pytest would cut short
    return problems


@pytest.mark.long
def test_a_short_soak_of_saves():
    assert lost_or_wrong([*range(5), *range(6, 10), 80161, 80197]) == []


@pytest.mark.sim
@pytest.mark.long
def test_a_short_soak_of_saves_on_simulated_nccl(sim):
    assert lost_or_wrong(range(5, 36, 6), sim) == []


@pytest.mark.long
def test_a_short_soak_of_hangs(backend):
    plans = [p for p in map(soak_hangs.draw, range(36)) if p.backend == backend["JOB_BACKEND"]][:12]
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda batch: soak_hangs.run(batch, backend), [plans[:6], plans[6:]])
    assert [problem for batch in results for problem in batch if problem] == []


@pytest.mark.sim
@pytest.mark.waits
@pytest.mark.parametrize("seed", [886, 3718], ids=["overtakes a collective", "may be buffered"])
def test_a_send_neither_hides_a_deadlock_nor_gives_it_a_wrong_line(sim, seed):
    assert soak_hangs.run([soak_hangs.draw(seed)], sim) == [None]


def test_no_fault_goes_to_the_shell_before_the_launcher(monkeypatch):
    """bash ignores SIGQUIT, which this seed sends 3 ms after the launch."""
    slow = [each.replace("; exec", "; sleep 1; exec") for each in soak.BYSTANDER]
    monkeypatch.setattr(soak, "BYSTANDER", slow)
    assert soak.run(5057) is None
