"""Samples images from trained stages, and lays them out as grids."""
