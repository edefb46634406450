"""What the benchmarks share. They watch jobs from outside with the tests' harness."""

import compileall
import statistics
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT / "tests"))
compileall.compile_dir(ROOT / "nccl_spawn", quiet=1)  # as an installed package would be

import harness  # noqa: E402


@contextmanager
def job(argv, **options):
    with tempfile.TemporaryDirectory() as folder:
        started = harness.Job(Path(folder, "job"), list(map(str, argv)), **options)
        try:
            yield started
        finally:
            started.close()


def seconds_to_finish(argv):
    """From the launch until the last process is gone."""
    with job(argv) as started:
        assert started.end(600) == 0, started
        return started.emptied_at - started.began


def spread(values):
    middle, low, high = (float(f"{each(values):.3g}") for each in (statistics.median, min, max))
    return f"{middle:g} ({low:g}-{high:g})"


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))
