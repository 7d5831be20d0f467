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

    decayed: bool  # whether weight decay applies
    in_backbone: bool


class Quantisation(NamedTuple):
    """How the layers of a quantisation-aware model round."""

    delay: int  # the number of steps before rounding starts
    momentum: float  # the momentum of the activations' moving ranges
    steps: tf.Variable  # the number of steps taken so far


@dataclass
class VariableStore:
    """All variables of one model, by name."""

    seed: int = 0
    # Existing variables, which layers get in place of new ones of the same names.
    given: Variables = field(default_factory=dict)
    variables: dict[str, tf.Variable] = field(default_factory=dict)
    roles: dict[str, Role] = field(default_factory=dict)
    # The variables that follow the data instead of a gradient, such as a norm's moving mean.
    moving: dict[str, tf.Variable] = field(default_factory=dict)
    # The names of the moving variables that belong to a `MovingNormaliser`.
    normalisers: list[str] = field(default_factory=list)
    # The names of the variables that several layers may ask for.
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
        """Whether the variables of this scope are trained."""
        return self.trainable and self.prefix.startswith(self.only)

    def child(self, name: str, trainable: bool = True) -> "Scope":
        """The scope of a part of this layer. It is trained only if this scope is too."""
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
        """Makes a variable. Layers that all ask for a `shared` one of one name get the same one."""
        name = self.prefix + name
        store = self.store
        if name in store.variables:
            can_share = shared and name in store.shared and store.variables[name].shape == shape
            if not can_share:
                raise ValueError(
                    f"two layers make the variable {name}. Give each its own scope.child(...)."
                )
            return store.variables[name]
        if name in store.given:
            variable = store.given[name]
        else:
            # The name seeds the draw, so that adding a layer leaves the others' first values alone.
            random = np.random.default_rng([store.seed, zlib.crc32(name.encode())])
            value = initial(random, shape) if callable(initial) else np.full(shape, initial)
            variable = tf.Variable(
                value.astype(np.float32), trainable=self.learns and trainable, name=name
            )
        store.variables[name] = variable
        store.roles[name] = Role(decayed, self.in_backbone)
        if shared:
            store.shared.add(name)
        return variable

    def add_moving(self, name: str, shape: tuple[int, ...], initial: float) -> tf.Variable:
        """Makes a moving variable, which changes through `ForwardContext.record_update`."""
        variable = self.add(name, shape, initial, trainable=False)
        self.store.moving[self.prefix + name] = variable
        return variable


def normal(deviation: float) -> Initializer:
    """An initialiser that draws from a normal distribution about zero."""
    return lambda random, shape: deviation * random.standard_normal(shape, np.float32)


ZEROS = normal(0)


def by_fan_in(gain: float) -> Initializer:
    """He's initialiser. A gain of 2 keeps the variance through a ReLU, and 1 without one."""

    def initialise(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        fan_in = np.prod(shape[:-1])
        return normal((gain / fan_in) ** 0.5)(random, shape)

    return initialise


def values_of(variables: Variables) -> dict[str, np.ndarray]:
    """The variables' present values, by name."""
    return {name: np.asarray(variable.numpy()) for name, variable in variables.items()}


def assign(variables: Variables, values: Mapping[str, np.ndarray]) -> None:
    """Sets the variables that `values` names, and leaves the others alone."""
    for name, value in values.items():
        variables[name].assign(value)
