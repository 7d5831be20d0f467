"""For the few functions that have a cheaper way to the same result under XLA."""

import tensorflow as tf


def is_compiling() -> bool:
    """Whether the graph that is being traced is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None
