"""The stop: who is signalled, freed and killed, and when. docs/stopping.md has the rule."""
