"""The quality of a cascade after equal training time. docs/reference/learning.md has the method and the results."""
