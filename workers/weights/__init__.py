"""Loads weights from outside a stage's own latest checkpoint."""
