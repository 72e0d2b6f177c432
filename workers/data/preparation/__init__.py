"""Turns examples into shards, in tasks that any process can run and that are safe to repeat."""
