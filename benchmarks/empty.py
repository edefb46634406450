"""A script with no imports."""
