"""Gives each forked rank the fresh seeds that its own imports would have drawn.

A generator that was given a seed, or a state, keeps it. No library records which of the two has
happened, so the imports are watched.
"""

import ctypes
import gc
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakValueDictionary

from ...._rank.import_hook import AfterImport
from . import numpy_seeds

Renewal = Callable[[], object]


@contextmanager
def watching() -> Iterator[Callable[[], None]]:
    """Around the imports. Gives what each new rank must call."""
    renewals: list[Renewal] = []

    def renew() -> None:
        for each in renewals:
            each()

    with ExitStack() as patched:
        python, torch, entropy = _Python(patched), _Torch(patched), _noted_entropy(patched)
        yield renew
    renewals += python.renewals() + torch.renewals()
    if "numpy.random" in sys.modules:
        renewals.append(numpy_seeds.Unseeded(entropy).renew)


def _observe(patched: ExitStack, owner: Any, name: str, note: Callable[..., object]) -> None:
    """After each call of that function, call `note` with its result and its arguments."""
    original = getattr(owner, name)

    @wraps(original)
    def observed(*args: Any, **keywords: Any) -> Any:
        result = original(*args, **keywords)
        note(result, *args, **keywords)
        return result

    _replace(owner, name, observed)
    patched.callback(_replace, owner, name, original)


def _replace(owner: Any, name: str, value: object) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # a class that is written in C
        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


def _noted_entropy(patched: ExitStack) -> set[int]:
    """The numbers that `secrets` gives out, which is where NumPy takes a missing seed from."""
    drawn: set[int] = set()
    if early := sys.modules.get("numpy.random"):  # as a sitecustomize may have imported it
        sequence = early.mtrand._rand._bit_generator._seed_seq
        drawn.update([sequence.entropy] if sequence else [])
    _observe(patched, random, "_urandom", lambda data, size: drawn.add(int.from_bytes(data, "big")))
    return drawn


class _Python:
    def __init__(self, patched: ExitStack) -> None:
        self._global: random.Random = vars(random)["_inst"]
        self._unseeded = WeakValueDictionary({id(self._global): self._global})
        self._unseeded_states: set[int] = set()  # libraries put a state back after using a seed
        for name in ("seed", "getstate", "setstate"):
            note = getattr(self, f"_on_{name}")
            _observe(patched, random.Random, name, note)
            _observe(patched, random, name, partial(self._for_global, note))

    def _for_global(self, note: Any, result: object, /, *args: Any, **keywords: Any) -> None:
        note(result, self._global, *args, **keywords)

    def _on_seed(self, _: None, generator: Any, a: object = None, version: int = 2) -> None:
        self._note(generator, a is None)

    def _on_getstate(self, state: Any, generator: Any) -> None:
        if id(generator) in self._unseeded:
            self._unseeded_states.add(hash(state[1]))

    def _on_setstate(self, _: None, generator: Any, state: Any) -> None:
        self._note(generator, hash(state[1]) in self._unseeded_states)

    def _note(self, generator: Any, is_unseeded: bool) -> None:
        self._unseeded.pop(id(generator), None)
        if is_unseeded:
            self._unseeded[id(generator)] = generator

    def renewals(self) -> list[Renewal]:
        found: list[Renewal] = [
            partial(random.Random.seed, each) for each in self._unseeded.values()
        ]
        if id(self._global) not in self._unseeded:  # Python reseeds this one in each forked child
            found.append(partial(self._global.setstate, self._global.getstate()))
        return found


class _Torch:
    """A new torch.Generator has a constant seed, until its seed() is called."""

    def __init__(self, patched: ExitStack) -> None:
        self._patched = patched
        self._drawn: list[tuple[Any, int]] = []
        hook = AfterImport(["torch"], self._watch)
        hook.install()
        patched.callback(hook.uninstall)

    def _watch(self, name: str, torch: Any) -> None:
        if default := getattr(torch, "default_generator", None):
            self._drawn.append((default, default.initial_seed()))
            _observe(self._patched, torch.Generator, "seed", self._on_seed)

    def _on_seed(self, seed: int, generator: Any) -> None:
        self._drawn.append((generator, seed))

    def renewals(self) -> list[Renewal]:
        return [each.seed for each, seed in self._drawn if each.initial_seed() == seed]
