"""The rank's side of a stop: its exception, and its aborts and cuts."""
