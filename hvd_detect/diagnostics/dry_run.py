"""`train --dry-run`: what a job would do, told before it waits in a queue."""

from hvd_detect.distributed.world import World
from hvd_detect.system.console import counted
from hvd_detect.training.logging import reporting
from hvd_detect.training.planning.plan import make_plan
from hvd_detect.training.planning.request import Request
from hvd_detect.training.step.replica import Replica


def describe_run(request: Request, world: World) -> str:
    """Reads the data and any checkpoint, and builds the model, so their faults show too."""
    plan = make_plan(request, world.placements)
    train, buckets = plan.config.train, Replica(plan, world).buckets
    software = world.placement.software
    device = f"each with a GPU like this {software.model}" if software else "on CPUs"
    lines = [reporting.opening_summary(plan, f"{counted(world.size, 'rank')}, {device}")]
    if world.size > 1:
        # In a ring, each rank sends nearly twice the gradients.
        sent = buckets.bytes * 2 * (world.size - 1) / world.size
        lines.append(
            f"each rank sends {sent / 1e6:.1f} MB a step, in {train.allreduce_precision}, as "
            + counted(len(buckets.members), "bucket")
        )
    saved = [f"every {train.checkpoint_every} steps"] if train.checkpoint_every else []
    saved += [f"every {train.checkpoint_seconds:g} s"] if train.checkpoint_seconds else []
    is_scored = plan.dataset.val and train.eval_every
    scored = f"scored every {train.eval_every} steps" if is_scored else "never scored"
    lines.append(f"{scored}; saved {', '.join([*saved, 'at the end'])}")
    if not software:
        lines.append(
            "On GPUs, each `auto` of train.precision, train.xla and train.allreduce_precision "
            "chooses anew."
        )
    return "\n".join([*lines, "That was a dry run: nothing was trained, and no folder was made."])
