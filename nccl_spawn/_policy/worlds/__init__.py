"""Ranks that we did not launch: each default group of theirs is a world, with its own State."""
