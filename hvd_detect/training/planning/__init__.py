"""Settles a run before it starts: a new one from its recipe, a resumed one from its checkpoint.

Planning loads TensorFlow only to open another library's weights.
"""
