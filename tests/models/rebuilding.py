"""Builds our backbone for a Keras network, and compares the two."""

from dataclasses import replace
from types import SimpleNamespace

import tensorflow as tf

from hvd_detect.config import extensions
from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.specs import backbone_of
from hvd_detect.nn.scope import Scope
from hvd_detect.weights.keras import import_keras


def backbone(name, use="maps", dtype="float32", **settings):
    """`name` may also be a user's function."""
    name = extensions.register(name, set()) if callable(name) else name
    config = ModelConfig(**{"backbone": name, "norm": "frozen", "frozen_stages": 2} | settings)
    extensions.allow([name])
    scope = Scope(dtype=dtype)
    built = backbone_of(config).build(scope.child("backbone"), config, use)
    return built, SimpleNamespace(config=config, use=use, variables=scope.store.variables)


def imported_values(scope, **settings):
    return import_keras(replace(scope.config, **settings), scope.use, scope.variables).arrays


def assert_close(found, expected, tolerance=1e-3):
    assert found.shape == expected.shape
    error = float(tf.norm(tf.cast(found, tf.float32) - expected) / (tf.norm(expected) + 1e-9))
    print(f"relative error {error:.1e}")
    assert error < tolerance
