"""Decides from what the ranks report whether the job is stuck, and on whom. All pure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hvd_detect.config.schema import TrainConfig

# Ranks import TensorFlow at very different speeds, whatever train.stall_seconds says.
_LEAST_TO_JOIN = 60

Kind = Literal["quick", "slow", "waiting", "connecting"]


@dataclass
class Limits:
    """A process's time limits: first from the command line, and then from the run's config."""

    stall: float = TrainConfig.stall_seconds
    slow_work: float = TrainConfig.slow_work_seconds

    @property
    def join(self) -> float:
        return max(self.stall, _LEAST_TO_JOIN)


class Activity(NamedTuple):
    """What a rank's main thread is doing. In a collective it is `waiting`, or `connecting`."""

    label: str
    kind: Kind
    serial: int  # tells two of one label apart

    @property
    def is_collective(self) -> bool:
        return self.kind in ("waiting", "connecting")


@dataclass
class View:
    """One rank, as another sees it. Times are in seconds."""

    activity: Activity = Activity("starting", "slow", -1)
    age: float = 0.0  # of the activity
    silence: float = 0.0


class Stall(NamedTuple):
    message: str
    ranks: list[int]
    silent: bool = False


def find_silence(views: Mapping[int, View], hosts: Sequence[str], limits: Limits) -> Stall | None:
    if all(view.silence <= limits.stall for view in views.values()):
        return None
    # Ranks behind one cut link fall silent a beat apart.
    ranks = [rank for rank, view in views.items() if view.silence > limits.stall / 2]
    return Stall(
        f"no heartbeat from {name_ranks(ranks, hosts)} for {limits.stall:g} s "
        "(train.stall_seconds): frozen, or the network is cut.",
        ranks,
        silent=True,
    )


def find_stall(views: Mapping[int, View], hosts: Sequence[str], limits: Limits) -> Stall | None:
    """The stall that should end the job, if there is one. `views` holds every rank."""
    if silence := find_silence(views, hosts, limits):
        return silence
    # What a rank that is falling silent last said is stale, and would name the wrong cause.
    if any(view.silence > limits.stall / 2 for view in views.values()):
        return None
    working = {rank: view for rank, view in views.items() if not view.activity.is_collective}
    waits = [view.age for rank, view in views.items() if rank not in working]
    collective = views[min(views)].activity
    patience = limits.join if collective.kind == "connecting" else limits.stall
    if not working and min(waits) > patience:
        return Stall(
            f"all ranks have waited {patience:g} s (train.stall_seconds) in "
            f"{collective.label}, though each is alive. The network that carries "
            "it is cut or misconfigured, or a GPU hangs; python -m hvd_detect.doctor tests both.",
            list(views),
        )
    awaited = max(waits, default=0) > limits.stall
    for kinds, limit, key in (
        (["quick"] if awaited else [], limits.stall, "train.stall_seconds"),
        (["quick", "slow"], limits.slow_work, "train.slow_work_seconds"),
    ):
        late = [
            r for r, view in working.items() if view.activity.kind in kinds and view.age > limit
        ]
        if late:
            return Stall(
                f"{name_ranks(late, hosts)} has been {views[late[0]].activity.label} for "
                f"{limit:g} s. Check its disk and its GPU; if the work takes that long, "
                f"raise {key}.",
                late,
            )
    return None


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Such as "rank 1 on node1 and ranks 4, 5 on node2"."""
    by_host: dict[str, list[str]] = {}
    for rank in ranks:
        by_host.setdefault(hosts[rank], []).append(str(rank))
    return " and ".join(
        f"{'ranks' if len(numbers) > 1 else 'rank'} {', '.join(numbers)} on {host}"
        for host, numbers in by_host.items()
    )
