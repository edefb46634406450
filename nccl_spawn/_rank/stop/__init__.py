"""The rank's side of a stop: its exception, its aborts and cuts, and its saves."""
