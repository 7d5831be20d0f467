"""The heartbeat and its links, between two threads that stand for the ranks of one host."""

import queue
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hvd_detect.distributed.heartbeat import Heartbeat
from hvd_detect.distributed.links import connect_ranks
from hvd_detect.distributed.placement import Placement
from hvd_detect.distributed.stalls import Limits
from hvd_detect.distributed.world import World


class ThreadWorld(World):
    # In an elastic job, the loss of a rank does not end the process.
    elastic_job = "two threads"

    def __init__(self, rank, mailbox):
        super().__init__(Placement(rank, "host", threads=1), Limits())
        self.rank = rank
        self.size = self.local_size = 2
        self.placements *= 2
        self.mailbox = mailbox

    def broadcast(self, value, root=0):
        if self.rank != root:
            return self.mailbox.get(timeout=10)
        self.mailbox.put(value)
        return value


@pytest.fixture
def ranks():
    """Rank 0's world, its link to rank 1, and rank 1's link to it."""
    mailbox = queue.Queue()
    worlds = [ThreadWorld(rank, mailbox) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        of_chief, of_other = pool.map(lambda world: connect_ranks(world, seconds=10), worlds)
    with of_chief[1].socket, of_other[0].socket:
        yield worlds[0], of_chief[1], of_other[0]


def test_a_link_carries_whole_messages_until_its_peer_goes(ranks):
    _, to_other, to_chief = ranks
    to_chief.socket.sendall(b'{"end"')
    assert to_other.receive() == []
    to_chief.socket.sendall(b": 1}\n")
    assert to_other.receive() == [{"end": 1}]
    to_chief.socket.close()
    assert to_other.receive() is None


def test_the_heartbeat_names_a_rank_that_dies(ranks, capsys):
    world, to_other, to_chief = ranks
    heartbeat = Heartbeat(world, {1: to_other})
    try:
        assert to_chief.receive()[0] == {"activity": list(world.activity)}
        to_chief.socket.close()
        deadline = time.monotonic() + 10
        while not heartbeat.lost_a_rank and time.monotonic() < deadline:
            time.sleep(0.01)
    finally:
        heartbeat.close()
    assert heartbeat.dead == {1}
    assert "rank 1 on host died without a word" in capsys.readouterr().err
