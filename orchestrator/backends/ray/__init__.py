"""The Ray backend, which runs each group of workers on its own devices."""
