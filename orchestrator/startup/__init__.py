"""Checks and resolves all that `train` can before it writes to the store."""
