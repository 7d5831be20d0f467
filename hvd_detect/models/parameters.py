"""A model's variables, under names that we choose and that checkpoints keep."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]


@dataclass(frozen=True)
class Scope:
    """Makes variables under a prefix. Every scope of a model shares one `variables`."""

    seed: int
    prefix: str = ""
    trainable: bool = True
    variables: dict[str, tf.Variable] = field(default_factory=dict)

    def child(self, name: str, trainable: bool = True) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}/", trainable=self.trainable and trainable)

    def add(
        self, name: str, shape: tuple[int, ...], initial: Initializer | float, fixed: bool = False
    ) -> tf.Variable:
        name = self.prefix + name
        assert name not in self.variables, name
        if callable(initial):
            # Seeded by name, so that adding a layer leaves the others' first values alone.
            value = initial(np.random.default_rng([self.seed, zlib.crc32(name.encode())]), shape)
        else:
            value = np.full(shape, initial)
        variable = tf.Variable(value.astype(np.float32), self.trainable and not fixed, name=name)
        self.variables[name] = variable
        return variable


def normal(deviation: float) -> Initializer:
    return lambda random, shape: deviation * random.standard_normal(shape, np.float32)


def by_fan_in(gain: float) -> Initializer:
    """A gain of 2 keeps the variance through a ReLU, and 1 through nothing."""
    return lambda random, shape: normal((gain / np.prod(shape[:-1])) ** 0.5)(random, shape)


def values_of(variables: Mapping[str, tf.Variable]) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray]) -> None:
    for name, value in values.items():
        variables[name].assign(value)
