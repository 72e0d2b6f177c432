"""The jobs that a worker runs: train, evaluate and preview."""
