"""From annotation files to batches: files, examples, the stream, tensors."""
