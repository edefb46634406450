"""What the supervisor, the ranks and the guardian have in common."""
