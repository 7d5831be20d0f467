"""What `benchmark` measures and shows."""
