"""A thread on each rank that notices a dead, frozen, cut-off or stuck rank, and ends the job.

Horovod's stall check cannot: it runs in the loop that such a rank blocks. Rank 0 hears from all
ranks, and speaks for the job. The others hear from rank 0, and speak only if it is the one lost.
"""

import selectors
import threading
import time
from typing import NoReturn

from hvd_detect.distributed import failure
from hvd_detect.distributed.links import Link, Message
from hvd_detect.distributed.stalls import (
    Activity,
    Stall,
    View,
    find_silence,
    find_stall,
    name_ranks,
)
from hvd_detect.distributed.world import World
from hvd_detect.system import console

_BEAT_SECONDS = 0.5
_RESUME = "Run the same command to resume from the last checkpoint."


class Heartbeat:
    def __init__(self, world: World, links: dict[int, Link]) -> None:
        """In an elastic job, a lost rank is named, and the rest go on."""
        self._world, self._links, self._elastic = world, links, bool(world.elastic_job)
        self._rank, self._hosts = world.rank, world.hosts
        self._views = {rank: View() for rank in sorted([world.rank, *links])}
        self._selector = selectors.DefaultSelector()
        for rank, link in links.items():
            self._selector.register(link.socket, selectors.EVENT_READ, rank)
        self._sending = threading.Lock()
        self._closed = threading.Event()
        self.lost_a_rank = False
        self.dead: set[int] = set()
        self._thread = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._thread.start()
        failure.report_through(self._report)

    def close(self) -> None:
        """Leave in good order, so that no rank takes it for a death."""
        failure.report_through(None)
        self._closed.set()
        self._thread.join()
        self._tell_all(leaving=True)
        for link in self._links.values():
            link.socket.close()
        self._selector.close()

    def _beat(self) -> None:
        last = time.monotonic()
        try:
            while not self._closed.is_set():
                for key, _ in self._selector.select(last + _BEAT_SECONDS - time.monotonic()):
                    self._hear(key.data)
                if (elapsed := time.monotonic() - last) >= _BEAT_SECONDS:
                    last += elapsed
                    # A longer gap was this rank's own, as when the whole job is suspended.
                    self._tick(min(elapsed, 4 * _BEAT_SECONDS))
        except Exception as error:
            failure.fail(error)

    def _tick(self, seconds: float) -> None:
        for view in self._views.values():
            view.age += seconds
            view.silence += seconds
        activity, limits = self._world.activity, self._world.limits
        self._see(self._rank, activity)
        self._tell_all(activity=activity)
        if self.lost_a_rank:
            # Gloo's own timeout should have broken the collective by now.
            if activity.is_collective and self._views[self._rank].age > 3 * limits.join:
                self._end(f"the ranks could not go on after the loss of one.\n{_RESUME}", 1)
            return
        find = find_stall if self._rank == 0 else find_silence
        if stall := find(self._views, self._hosts, limits):
            self._act_on(stall)

    def _hear(self, rank: int) -> None:
        messages = self._links[rank].receive()
        if messages is None:
            self._forget(rank)
            self.dead.add(rank)
            death = (
                f"{name_ranks([rank], self._hosts)} died without a word: it crashed, or was "
                "killed, as the kernel does when memory runs out."
            )
            self._act_on(Stall(death, [rank]))
        for message in messages or ():
            self._handle(rank, message)

    def _handle(self, rank: int, message: Message) -> None:
        if "activity" in message:
            self._see(rank, Activity(*message["activity"]))
        elif "leaving" in message:
            self._forget(rank)
        elif "failure" in message:
            self._end(message["failure"], message["status"])
        else:
            failure.end(None, message["end"])

    def _see(self, rank: int, activity: Activity) -> None:
        view = self._views[rank]
        self._views[rank] = View(activity, view.age if activity == view.activity else 0.0)

    def _forget(self, rank: int) -> None:
        self._selector.unregister(self._links[rank].socket)
        del self._views[rank]

    def _act_on(self, stall: Stall) -> None:
        if not self._elastic or len(stall.ranks) == len(self._hosts):
            # With rank 0 lost, rank 1 speaks, and the launcher ends the rest before they do.
            time.sleep(failure.GRACE_SECONDS if self._rank > 1 else 0)
            self._end(f"{stall.message}\n{_RESUME}", 1, force=stall.silent)
        if self._rank <= 1:
            console.warn(stall.message)
        self.lost_a_rank = True
        for rank in stall.ranks:
            if rank == self._rank:
                failure.end(None, 1)
            elif self._rank == 0:
                self._links[rank].send(end=1)

    def _report(self, text: str, status: int) -> None:
        """Reports a failure to rank 0, and returns only if that does not take it up."""
        if self._rank == 0:
            self._end(text, status)
        self._tell_all(failure=text, status=status)
        time.sleep(failure.GRACE_SECONDS)

    def _end(self, text: str, status: int, force: bool = False) -> NoReturn:
        failure.end(text, status, lambda: self._tell_all(end=status), force or self._rank > 0)

    def _tell_all(self, **message: object) -> None:
        with self._sending:
            for link in self._links.values():
                link.send(**message)
