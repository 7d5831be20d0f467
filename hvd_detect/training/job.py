"""A job from its request to its end. An elastic one is a series of runs on different ranks.

After each change, the rank that has got furthest hands its state to rank 0, which saves it. The
new ranks then resume from that checkpoint as any job would.
"""

from contextlib import closing

from hvd_detect.distributed.world import World
from hvd_detect.training import checkpoints
from hvd_detect.training.lock import RunLock
from hvd_detect.training.loop import Run, Snapshot
from hvd_detect.training.plan import KeptBatch, Plan, make_plan
from hvd_detect.training.preflight import check_images, check_ranks
from hvd_detect.training.request import Request
from hvd_detect.training.run_folder import writing_to


def train(request: Request, world: World) -> None:
    snapshot = None
    while True:
        run = None
        try:
            with closing(RunLock(request.output, world.elastic_job)) as lock:
                run = Run(_plan(request, world, lock, snapshot), world, lock)
                if run.train():
                    return
        except Exception as error:
            if not world.survives(error):
                raise
        snapshot = (run and run.snapshot()) or snapshot
        del run
        world.regroup()


def _plan(request: Request, world: World, lock: RunLock, snapshot: Snapshot | None) -> Plan:
    check_ranks(request, world)
    steps = world.gather(snapshot.state.progress.step if snapshot else -1)
    furthest = world.broadcast(snapshot, root=steps.index(max(steps)))

    def settle() -> Plan:
        # A new folder is made only once the plan holds.
        if furthest or request.output.is_dir():
            lock.take()
        kept = _save(request, furthest) if furthest else None
        return make_plan(request, world.placements, kept)

    plan = world.from_chief(settle, "reading the data and the checkpoint")
    train = plan.config.train
    world.limits.stall, world.limits.slow_work = train.stall_seconds, train.slow_work_seconds
    check_images(plan.dataset, world)
    return plan


def _save(request: Request, snapshot: Snapshot) -> KeptBatch:
    if snapshot.state.progress.step > max(checkpoints.saved_steps(request.output), default=0):
        with writing_to(request.output):
            checkpoints.write_checkpoint(
                request.output, snapshot.state, snapshot.weights, snapshot.optimizer
            )
    return snapshot.batch
