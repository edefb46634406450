"""The fork server, which imports modules once and forks each rank. This is its owner's side."""
