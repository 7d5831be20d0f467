"""A detector, a transform and a logger, as a user would write them (docs/extending.md)."""
