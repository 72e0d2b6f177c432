"""Speed, each figure beside its baseline. docs/performance.md has the method and the results."""
