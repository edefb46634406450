"""Who waits for whom: the proof, the verdicts on a running job, and its pictures."""
