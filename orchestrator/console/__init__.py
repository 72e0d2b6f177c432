"""Prints progress and summaries for people, as text that is safe for a terminal."""
