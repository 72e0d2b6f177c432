"""The training time until samples match their prompts. docs/reference/performance.md has the method and the results."""
