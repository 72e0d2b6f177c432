"""Keeps the metrics files, the trackers, the report and the log in step with a run."""
