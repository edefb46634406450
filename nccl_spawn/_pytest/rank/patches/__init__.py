"""What the marker changes in a test's process, beyond what every rank does."""
