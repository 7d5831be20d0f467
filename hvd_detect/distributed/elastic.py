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

_HOROVODS_WAIT_FOR_HOSTS = 600


class ElasticWorld(HorovodWorld):
    def __init__(self, launch: Launch, limits: Limits) -> None:
        from horovod.common.elastic import notification_manager

        notification_manager.register_listener(self)
        notification_manager.init()
        meeting = (os.environ[f"HOROVOD_GLOO_RENDEZVOUS_{part}"] for part in ("ADDR", "PORT"))
        self.elastic_job = "elastic job at " + ":".join(meeting)
        super().__init__(launch, limits)

    def on_hosts_updated(self, *_: object) -> None:
        """Horovod calls this, on a thread of its own."""
        self.hosts_changed = True

    @property
    def lost_a_rank(self) -> bool:
        return self._heartbeat.lost_a_rank

    @property
    def is_first_survivor(self) -> bool:
        # Not when rank 0 is only silent: it may be saving too, on its side of a cut link.
        elsewhere = [rank for rank, host in enumerate(self.hosts) if host != self.hosts[0]]
        return self.is_chief or (0 in self._heartbeat.dead and [self.rank] == elsewhere[:1])

    def confirm(self, sums: list[tf.Tensor]) -> list[tf.Tensor]:
        # An all-reduce that NCCL has aborted may count as finished. Then some rank has failed, and
        # so this one fails too.
        with tf.device("CPU"), tf.control_dependencies(sums):
            return [self.sum(tf.identity(1.0), "confirmation")]

    def survives(self, error: Exception) -> bool:
        lost = self.lost_a_rank and not isinstance(error, ExplainedError)
        return lost or failure.is_broken_collective(error)

    def regroup(self) -> None:
        self._heartbeat.close()
        self.hosts_changed = False
        for_hosts = int(os.environ.get("HOROVOD_ELASTIC_TIMEOUT", _HOROVODS_WAIT_FOR_HOSTS))
        seconds = for_hosts + self.limits.join
        # Horovod aborts a rank whose host is no longer listed, here, and says so.
        with failure.deadline(
            seconds,
            f"the job did not regroup in {seconds:g} s: there are too few hosts, or the launcher "
            "waits for a lost one. Run the same command to resume from the last checkpoint.",
        ):
            hvd.shutdown()
            hvd.init()
        os.environ.update(HOROVOD_RANK=str(hvd.rank()), HOROVOD_SIZE=str(hvd.size()))
        self._meet()
