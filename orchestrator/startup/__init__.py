"""Everything that `train` checks and resolves before it writes to the store."""
