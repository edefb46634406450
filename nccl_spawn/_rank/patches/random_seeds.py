"""Gives a rank of --preload the fresh seeds that its own imports would have drawn."""

import sys


def renew() -> None:
    """`random` reseeds itself in a forked child. These two do not."""
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
