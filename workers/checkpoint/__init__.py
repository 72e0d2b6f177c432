"""Checkpoints: their tensors, their metadata, and writing them in the background."""
