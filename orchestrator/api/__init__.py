"""The Python API. Each module implements one operation, and the commands in `cli` call these."""
