"""A model's variables, under names that we choose and that checkpoints keep."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import tensorflow as tf

Initializer = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
Variables = Mapping[str, tf.Variable]


class Role(NamedTuple):
    """What the optimizer needs to know of a variable."""

    decayed: bool
    in_backbone: bool


class Quantisation(NamedTuple):
    """How the layers of a quantisation-aware model round."""

    delay: int  # steps in floating point
    momentum: float  # of the activations' ranges
    steps: tf.Variable  # taken so far


@dataclass
class VariableStore:
    """All variables of one model, by name."""

    seed: int = 0
    given: Variables = field(default_factory=dict)  # used in place of new ones
    variables: dict[str, tf.Variable] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    # Those that follow the data instead of a gradient, such as a norm's moving mean.
    moving: dict[str, tf.Variable] = field(default_factory=dict)
    # The moving ones that a `MovingNormaliser` holds.
    normalisers: list[str] = field(default_factory=list)
    shared: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Scope:
    """Makes variables under a prefix. A layer takes a scope of its own: `scope.child("conv1")`."""

    store: VariableStore = field(default_factory=VariableStore)
    prefix: str = ""
    trainable: bool = True
    only: tuple[str, ...] = ("",)  # the prefixes that may be trained
    in_backbone: bool = False
    dtype: str = "float32"  # of the activations; variables are always float32
    quantisation: Quantisation | None = None

    @property
    def learns(self) -> bool:
        return self.trainable and self.prefix.startswith(self.only)

    def child(self, name: str, trainable: bool = True) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}/", trainable=self.trainable and trainable)

    def add(
        self,
        name: str,
        shape: tuple[int, ...],
        initial: Initializer | float,
        *,
        trainable: bool = True,
        decayed: bool = False,
        shared: bool = False,
    ) -> tf.Variable:
        """A new variable. Layers that all ask for a `shared` one of the same name get the same."""
        name, store = self.prefix + name, self.store
        if name in store.variables:
            if not (shared and name in store.shared and store.variables[name].shape == shape):
                raise ValueError(
                    f"two layers make the variable {name}. Give each its own scope.child(...)."
                )
            return store.variables[name]
        if name in store.given:
            variable = store.given[name]
        else:
            # Seeded by name, so that adding a layer leaves the others' first values alone.
            random = np.random.default_rng([store.seed, zlib.crc32(name.encode())])
            value = initial(random, shape) if callable(initial) else np.full(shape, initial)
            variable = tf.Variable(value.astype(np.float32), self.learns and trainable, name=name)
        store.variables[name], store.roles[name] = variable, Role(decayed, self.in_backbone)
        if shared:
            store.shared.add(name)
        return variable

    def add_moving(self, name: str, shape: tuple[int, ...], initial: float) -> tf.Variable:
        """A variable that changes by what `ForwardContext.record_update` is given for it."""
        variable = self.add(name, shape, initial, trainable=False)
        self.store.moving[self.prefix + name] = variable
        return variable


def normal(deviation: float) -> Initializer:
    return lambda random, shape: deviation * random.standard_normal(shape, np.float32)


ZEROS = normal(0)


def by_fan_in(gain: float) -> Initializer:
    """He's initializer. A gain of 2 keeps the variance through a ReLU, and 1 through nothing."""
    return lambda random, shape: normal((gain / np.prod(shape[:-1])) ** 0.5)(random, shape)


def values_of(variables: Variables) -> dict[str, np.ndarray]:
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    for name, value in values.items():
        variables[name].assign(value)
