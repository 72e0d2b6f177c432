"""Output for people: progress, summaries and text that is safe to print."""
