"""Refuses ranks that would not train the same thing, before they start."""

import platform
from collections.abc import Mapping
from importlib import metadata

import tensorflow as tf

import hvd_detect
from hvd_detect.distributed.stalls import name_ranks
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError
from hvd_detect.system import console
from hvd_detect.system.cache import code_fingerprint

_MOST_DIFFERENCES_SHOWN = 5


def versions() -> dict[str, str]:
    """Returns the versions of the software that can affect a gradient."""
    return {
        "hvd_detect": f"{hvd_detect.__version__}+{code_fingerprint()[:8]}",
        "Python": ".".join(platform.python_version_tuple()[:2]),
        "TensorFlow": tf.__version__,
        **{name: metadata.version(name) for name in ("NumPy", "Pillow", "pycocotools")},
    }


def require_same(world: World, what: str, facts: Mapping[str, object], fix: str) -> None:
    """Raises on every rank unless all have rank 0's facts. The message calls them `what`."""
    local = {name: str(value) for name, value in facts.items()}
    expected = world.broadcast(local)
    differences_by_rank = world.gather(_describe_differences(local, expected))
    ranks = [rank for rank, lines in enumerate(differences_by_rank) if lines]
    if ranks:
        hosts = world.hosts
        differences = "\n".join(differences_by_rank[ranks[0]])
        raise InputError(
            f"the ranks see different {what}: {name_ranks(ranks, hosts)} against rank 0 on "
            f"{hosts[0]}. On rank {ranks[0]}:\n{differences}\n{fix}"
        )


def _describe_differences(local: dict[str, str], expected: dict[str, str]) -> list[str]:
    lines = [
        f"  {name}: {local.get(name, 'not set')}, but {expected.get(name, 'not set')} on rank 0"
        for name in expected | local
        if local.get(name) != expected.get(name)
    ]
    hidden = len(lines) - _MOST_DIFFERENCES_SHOWN
    if hidden > 0:
        return [*lines[:_MOST_DIFFERENCES_SHOWN], f"  and {hidden} more"]
    return lines


def require_same_software(world: World) -> None:
    if world.size > 1:
        facts = versions() | {"Horovod": world.build}
        require_same(world, "versions", facts, "Install the same on every host.")


def warn_of_outdated_builds(world: World) -> None:
    """Names the ranks whose Horovod lacks this release's patches. Every rank must call it."""
    are_current = world.gather(world.build_is_current)
    outdated = [rank for rank, is_current in enumerate(are_current) if not is_current]
    if outdated and world.is_chief:
        console.warn(
            f"the Horovod build at {name_ranks(outdated, world.hosts)} is out of date: it was not "
            "made with this release's patches, so training may be slower.\n"
            "Run there: python -m hvd_detect.build_horovod"
        )
