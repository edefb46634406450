"""Keeps checkpoints whole and right through a stop. docs/checkpoints.md has the promise."""
