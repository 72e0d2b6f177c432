"""Provides file operations on local folders and object stores, with retries. Only this package imports fsspec."""
