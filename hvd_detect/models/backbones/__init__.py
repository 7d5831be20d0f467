"""The feature extractors. `specs.py` lists them, and `weights/` loads their first weights."""
