"""torch's process groups, with their GPU work and their sockets, and how they are ended."""
