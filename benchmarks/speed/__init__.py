"""Speed, each figure beside its baseline. docs/reference/performance.md has the method and the results."""
