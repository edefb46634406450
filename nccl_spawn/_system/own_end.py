"""How this process's own code has ended, for jobs that it started and has not joined."""

failed = False
