"""One training step: the gradients, their all-reduce and the update."""
