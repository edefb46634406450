"""What the user is told: the last screen, stacks and the JSON report."""
