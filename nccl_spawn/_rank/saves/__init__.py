"""Keeps checkpoints whole and right through a stop. docs/stopping.md has the promise."""
