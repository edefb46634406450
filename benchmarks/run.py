"""Prints the figures of docs/performance.md. Run it on an idle machine."""

import argparse

import common  # noqa: F401  (first, as it puts the tests' harness on the path)

# isort: split
import endings
import fault_table
import features
import overhead
import speed
import testing
import visiting
import watching
import wrappers

PARTS = [
    "speed",
    "overhead",
    "saves",
    "endings",
    "watching",
    "jobs",
    "testing",
    "wrappers",
    "features",
    "faults",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
parser.add_argument("--rounds", type=int, default=3)
parser.add_argument("--match", default="", help="only rows that match this regular expression")
parser.add_argument("--no-peers", action="store_true", help="leave them out of the fault table")
parser.add_argument("--ours", nargs="+", default=fault_table.OURS, help="its columns of ours")
options = parser.parse_args()

if "speed" in options.parts:
    speed.main(options.rounds, options.match)
if "overhead" in options.parts:
    overhead.main(options.rounds)
if "saves" in options.parts:
    overhead.of_saves()
if "endings" in options.parts:
    endings.main(options.rounds)
if "watching" in options.parts:
    watching.main(options.rounds)
if "jobs" in options.parts:
    visiting.main(options.rounds)
if "testing" in options.parts:
    testing.main(options.rounds)
if "wrappers" in options.parts:
    wrappers.main(options.rounds, options.match)
if "features" in options.parts:
    speed.main(options.rounds, options.match, features.MEASURES)
if "faults" in options.parts:
    fault_table.main(options.match, not options.no_peers, options.ours)
