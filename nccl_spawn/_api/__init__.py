"""start() and run()."""
