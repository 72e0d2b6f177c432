"""Turns a user's files into prepared shards, and those shards into the batch for each step."""
