"""Defines, loads and validates the config of a run. docs/reference/config.md describes every key."""
