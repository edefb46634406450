"""Generators of every kind, made as a module is imported. JOB_GLOBALS is for the global ones."""

import copy
import os
import pickle
import random

import numpy as np
import torch

HOW = os.environ["JOB_GLOBALS"]
BIG = 0x8C3C010CB4754C905776BDAC5EE7501  # a seed of the size that NumPy recommends


class Subclass(random.Random):
    pass


def after(generator, change):
    change(generator)
    return generator


def with_state_of(generator, other):
    generator.bit_generator.state = other.bit_generator.state
    return generator


def torchs(generator):
    return lambda: torch.rand(1, generator=generator, dtype=torch.float64).item()


SHARED = np.random.SeedSequence()
UNSEEDED = {
    "Random": random.Random().random,
    "a subclass": Subclass().random,
    "Random, seeded and then not": after(random.Random(1), lambda each: each.seed()).random,
    "a copy of Random": copy.deepcopy(random.Random()).random,
    "default_rng": np.random.default_rng().random,
    "default_rng, used": after(np.random.default_rng(), lambda each: each.random(10**6)).random,
    "Philox": np.random.Generator(np.random.Philox()).random,
    "jumped": np.random.Generator(np.random.PCG64().jumped()).random,
    "a child": np.random.default_rng(SHARED.spawn(1)[0]).random,
    "a later child": lambda: np.random.default_rng(SHARED.spawn(1)[0]).random(),
    "RandomState": np.random.RandomState().random,
    "RandomState, with a normal kept": after(np.random.RandomState(), lambda e: e.normal()).normal,
    "RandomState, seeded and then not": after(np.random.RandomState(1), lambda e: e.seed()).random,
    "torch": torchs(after(torch.Generator(), lambda each: each.seed())),
}
SEEDED = {
    "Random": random.Random(1).random,
    "Random, later": after(random.Random(), lambda each: each.seed(2)).random,
    "a copy of Random": pickle.loads(pickle.dumps(random.Random(3))).random,
    "default_rng": np.random.default_rng(1).random,
    "default_rng, big": np.random.default_rng(BIG).random,
    "jumped": np.random.Generator(np.random.PCG64(1).jumped()).random,
    "given a state": with_state_of(np.random.default_rng(), np.random.default_rng(2)).random,
    "RandomState": np.random.RandomState(1).random,
    "RandomState, later": after(np.random.RandomState(), lambda each: each.seed(2)).random,
    "torch": torchs(torch.Generator().manual_seed(BIG >> 64)),
    "torch, by default": torchs(torch.Generator()),
}

states = random.getstate(), np.random.get_state(), torch.get_rng_state()
if HOW != "untouched":
    random.seed(5), np.random.seed(5), torch.manual_seed(5)
if HOW == "put back":
    random.setstate(states[0]), np.random.set_state(states[1]), torch.set_rng_state(states[2])
if HOW == "seeded anew":
    random.seed(), np.random.seed(), torch.seed()
GLOBALS = {"random's": random.random, "NumPy's": np.random.random, "torch's": torchs(None)}
(SEEDED if HOW == "seeded" else UNSEEDED).update(GLOBALS)


def draws():
    return [{name: draw() for name, draw in each.items()} for each in (UNSEEDED, SEEDED)]
