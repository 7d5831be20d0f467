"""The loader: from the stream of examples to batches on a canvas."""
