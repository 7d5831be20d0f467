"""Settles a run before it starts: a new one from its recipe, a resumed one from its checkpoint."""
