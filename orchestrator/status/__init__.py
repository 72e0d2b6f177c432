"""Reads each stage's state, scores and diagnosis from the store, without torch."""
