"""The training run: its plan, step, loop, checkpoints and reports."""
