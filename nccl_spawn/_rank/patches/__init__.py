"""The changes that a rank makes to the user's process."""
