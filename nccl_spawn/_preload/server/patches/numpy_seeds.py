"""Finds NumPy's generators that were given no seed, and seeds them anew.

The seed that a generator names is no proof: jumped(), a copy and a new `state` can all leave it
with the name of one that it does not follow. So its stream is compared with that seed's.
"""

import copy
import gc
import secrets
import sys
from collections import defaultdict
from typing import Any

_CHUNK = 1 << 12
_LONGEST_REPLAY = 1 << 27  # draws. Only a state that was replaced takes so many, about a second
_LONGEST_SEARCH = 1 << 23  # draws in all, for generators that do not follow their own seed


class Unseeded:
    def __init__(self, entropy: set[int]) -> None:
        """`entropy` has each seed that was taken from the system."""
        self._random = random = sys.modules["numpy.random"]
        gc.unfreeze()
        kinds = random.SeedSequence, random.BitGenerator, random.RandomState
        objects = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
        sequences, generators, legacy = ([o for o in objects if isinstance(o, k)] for k in kinds)
        self._sequences = [s for s in sequences if type(s.entropy) is int and s.entropy in entropy]
        self._generators = [
            (each, each._seed_seq, 0)
            for each in generators
            if each._seed_seq in self._sequences and _follows(each, each._seed_seq, _LONGEST_REPLAY)
        ]
        # RandomState.seed() keeps no record of its seed, and jumped() none of its original's.
        others = set(generators) - {each for each, _, _ in self._generators}
        candidates = list(map(random.SeedSequence, entropy))
        most = _LONGEST_SEARCH // max(1, len(others) * len(candidates))
        for number, each in enumerate(others, 1):
            if found := next((s for s in candidates if _follows(each, s, most)), None):
                jumps = number * (type(each) is not random.MT19937)  # to keep the streams apart
                self._generators.append((each, found, jumps * hasattr(each, "jumped")))
                self._sequences += [found] * (found not in self._sequences)
        renewed = [each for each, _, _ in self._generators]
        self._legacy = [each for each in legacy if each._bit_generator in renewed]

    def renew(self) -> None:
        """Those that shared a seed, such as the children of one spawn(), share the new one."""
        fresh: dict[int, int] = defaultdict(lambda: secrets.randbits(128))
        for each in self._sequences:
            each.__init__(**{**each.state, "entropy": fresh[each.entropy]})
        for generator, sequence, jumps in self._generators:
            renewed = type(generator)(sequence)
            generator.state = (renewed.jumped(jumps) if jumps else renewed).state
        for each in self._legacy:  # it may have kept the second of two normal values
            each.set_state(each._bit_generator.state)


def _follows(generator: Any, sequence: Any, most: int) -> bool:
    """Whether that seed leads to the generator's state, within about so many draws."""
    replay, tail = type(generator)(sequence), b""
    for name in ("inc", "key"):  # of PCG64 and of Philox, which keep it through any jump
        if name in replay.state["state"] and type(generator).__name__ != "MT19937":
            return str(replay.state["state"][name]) == str(generator.state["state"][name])
    # The stream of a legacy seed() begins elsewhere in its first block.
    wanted = copy.deepcopy(generator).random_raw(1024)[-4:].tobytes()
    for _ in range(1 + most // _CHUNK):
        if wanted in (drawn := tail + replay.random_raw(_CHUNK).tobytes()):
            return True
        tail = drawn[-len(wanted) :]
    return False
