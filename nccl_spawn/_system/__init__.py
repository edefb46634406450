"""Linux: processes, their tree and its sweep, signals, the terminal, the guardian and the relay."""
