"""Runs the loop that sends jobs to workers and tracks what they report."""
