"""Forked ranks draw as ranks do that import the modules for themselves."""

import sys

import pytest

from harness import CLI
from harness.marks import long

DRAW = "import events, generators; events.emit('drew', draws=generators.draws())"
THROUGH_RUN = f"""
    import nccl_spawn
    for _ in range(2):
        nccl_spawn.run(lambda rank: exec({DRAW!r}), nprocs=2, preload=["generators"])
"""
THROUGH_THE_MARKER = f"""
    import generators, pytest

    @pytest.mark.nccl_spawn(nprocs=2, backend=None)
    @pytest.mark.parametrize("round", [0, 1])
    def test_draws(round):
        {DRAW}
"""


@pytest.mark.parametrize(
    ("way", "how"),
    [
        *(("flag", how) for how in ("untouched", "seeded", "put back", "seeded anew")),
        ("run", "seeded"),
        ("marker", "untouched"),
        long("marker", "seeded"),
        # There the module's import is also torch's and NumPy's.
        pytest.param("flag", "untouched", marks=pytest.mark.cold, id="flag-untouched-cold"),
        pytest.param("flag", "seeded", marks=[pytest.mark.cold, pytest.mark.long], id="cold"),
    ],
)
def test_only_generators_with_no_seed_differ(spawn, python, run_pytest, write, way, how):
    env = {"JOB_GLOBALS": how}
    alone = spawn([sys.executable, "-c", DRAW], env=env)
    if way == "flag":
        job = spawn([*CLI, "--nproc-per-node=4", "--preload=generators", write(DRAW)], env=env)
    elif way == "run":
        job = python(THROUGH_RUN, env=env)
    else:
        job = run_pytest(THROUGH_THE_MARKER, env=env)
    assert (alone.end(), job.end()) == (0, 0), (alone, job)
    unseeded, seeded = zip(*(each["draws"] for each in job.events("drew")), strict=True)
    assert [name for name in unseeded[0] if len({each[name] for each in unseeded}) != 4] == []
    assert list(seeded) == [alone.events("drew")[0]["draws"][1]] * 4
