"""Feature extractors and their pretrained weights."""
