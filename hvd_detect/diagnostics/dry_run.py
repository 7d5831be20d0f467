"""`train --dry-run`, which says what a job would do before the job waits in a queue."""

from hvd_detect.distributed.world import World
from hvd_detect.system.console import counted
from hvd_detect.training.logging import reporting
from hvd_detect.training.planning.plan import Plan, make_plan
from hvd_detect.training.planning.request import Request
from hvd_detect.training.step.replica import Replica


def describe_run(request: Request, world: World) -> str:
    """Describes a run. To find faults, it reads the data and any checkpoint, and builds a model."""
    plan = make_plan(request, world.placements)
    buckets = Replica(plan, world).buckets
    software = world.placement.software
    device = f"each with a GPU like this {software.model}" if software else "on CPUs"
    lines = [reporting.opening_summary(plan, f"{counted(world.size, 'rank')}, {device}")]
    if world.size > 1:
        # In a ring, each rank sends nearly twice the gradients.
        sent = buckets.bytes * 2 * (world.size - 1) / world.size
        precision = plan.config.train.allreduce_precision
        pieces = counted(len(buckets.members), "bucket")
        lines.append(f"each rank sends {sent / 1e6:.1f} MB a step, in {precision}, as {pieces}")
    lines.append(_describe_scoring_and_saving(plan))
    if not software:
        lines.append(
            "On GPUs, each `auto` of train.precision, train.xla and train.allreduce_precision "
            "chooses anew."
        )
    lines.append("That was a dry run: nothing was trained, and no folder was made.")
    return "\n".join(lines)


def _describe_scoring_and_saving(plan: Plan) -> str:
    train = plan.config.train
    is_scored = plan.dataset.val and train.eval_every
    scored = f"scored every {train.eval_every} steps" if is_scored else "never scored"
    saves = []
    if train.checkpoint_every:
        saves.append(f"every {train.checkpoint_every} steps")
    if train.checkpoint_seconds:
        saves.append(f"every {train.checkpoint_seconds:g} s")
    saves.append("at the end")
    return f"{scored}; saved {', '.join(saves)}"
