"""Runs a job: turns what happens into events, and carries out the policy's actions."""
