"""Keeps the report, the metrics files, the experiment trackers and the log up to date with a run."""
