"""What checks a machine, a model or a dataset, and what measures speed."""
