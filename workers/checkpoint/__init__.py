"""Holds the tensors and metadata of checkpoints, and writes them in the background."""
