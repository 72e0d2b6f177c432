"""The `Stage` interface, its built-in implementations, and the code that creates stages and their models."""
