"""What rank 0 prints and records of a run, and hands to loggers and trackers."""
