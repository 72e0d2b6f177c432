"""A stage in training: its state, its steps, and its way to and from the store."""
