"""Runs each group of workers on its own devices, through Ray."""
