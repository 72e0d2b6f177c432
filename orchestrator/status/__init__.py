"""What the store says about a run: each stage's state, its scores and a diagnosis. It needs no torch."""
