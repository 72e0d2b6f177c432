"""Backbones: the networks that `DiffusionStage` trains."""
