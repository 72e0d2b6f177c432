"""The training time until samples match their prompts. docs/performance.md has the method and the results."""
