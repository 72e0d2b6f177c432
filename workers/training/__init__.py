"""A stage in training: its state, its step and the loop of steps. Start reading at `trainer.py`."""
