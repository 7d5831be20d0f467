"""A job under `horovodrun --min-np`, whose ranks come and go.

`hvd.elastic.run` is not used: it swallows any failure that it does not know by name.
"""

import os

import tensorflow as tf

from hvd_detect.distributed import failure
from hvd_detect.distributed.horovod_world import HorovodWorld, hvd
from hvd_detect.distributed.launch import Launch
from hvd_detect.distributed.stalls import Limits
from hvd_detect.errors import ExplainedError

# Horovod's default for HOROVOD_ELASTIC_TIMEOUT.
_SECONDS_TO_WAIT_FOR_HOSTS = 600


class ElasticWorld(HorovodWorld):
    """Ranks that can regroup when hosts are added or lost. `World` describes the methods."""

    def __init__(self, launch: Launch, limits: Limits) -> None:
        from horovod.common.elastic import notification_manager

        notification_manager.register_listener(self)
        notification_manager.init()
        address = os.environ["HOROVOD_GLOO_RENDEZVOUS_ADDR"]
        port = os.environ["HOROVOD_GLOO_RENDEZVOUS_PORT"]
        self.elastic_job = f"elastic job at {address}:{port}"
        super().__init__(launch, limits)

    def on_hosts_updated(self, *_: object) -> None:
        """Notes that the hosts have changed. Horovod calls this, on a thread of its own."""
        self.hosts_changed = True

    @property
    def lost_a_rank(self) -> bool:
        return self._heartbeat.lost_a_rank

    @property
    def is_first_survivor(self) -> bool:
        if self.is_chief:
            return True
        # A rank 0 that is only silent may be saving too, on its side of a cut link.
        if 0 not in self._heartbeat.dead:
            return False
        on_other_hosts = (rank for rank, host in enumerate(self.hosts) if host != self.hosts[0])
        return self.rank == next(on_other_hosts, None)

    def confirm(self, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        # An all-reduce that NCCL has aborted may count as finished. Then some rank has failed, and
        # so this further all-reduce, on the CPU, fails too.
        with tf.device("CPU"), tf.control_dependencies(sums):
            return [self.sum(tf.identity(1.0), "confirmation")]

    def survives(self, error: Exception) -> bool:
        if isinstance(error, ExplainedError):
            return False
        return self.lost_a_rank or failure.is_broken_collective(error)

    def regroup(self) -> None:
        self._heartbeat.close()
        self.hosts_changed = False
        wait_for_hosts = int(os.environ.get("HOROVOD_ELASTIC_TIMEOUT", _SECONDS_TO_WAIT_FOR_HOSTS))
        seconds = wait_for_hosts + self.limits.join
        # If this rank's host is no longer listed, Horovod aborts it in this block, and says so.
        with failure.deadline(
            seconds,
            f"the job did not regroup in {seconds:g} s: there are too few hosts, or the launcher "
            "waits for a lost one. Run the same command to resume from the last checkpoint.",
        ):
            hvd.shutdown()
            hvd.init()
        os.environ.update(HOROVOD_RANK=str(hvd.rank()), HOROVOD_SIZE=str(hvd.size()))
        self._meet()
