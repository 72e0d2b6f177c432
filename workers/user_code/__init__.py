"""Finds the code that a config names, and loads it wherever a job runs. Needs no torch."""

from workers.user_code.gathering import code_of, gather
from workers.user_code.loading import create

__all__ = ["code_of", "create", "gather"]
