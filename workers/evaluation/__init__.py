"""Measures stored weights: validation, and the quality of samples."""
