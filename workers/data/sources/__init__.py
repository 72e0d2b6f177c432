"""Finds the examples in a source, whatever its layout, without decoding any image."""
