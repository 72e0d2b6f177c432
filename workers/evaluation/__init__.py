"""Evaluates checkpoints: their validation losses, and the quality of their samples."""
