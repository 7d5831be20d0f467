"""From `train`'s arguments to its request. Only an old job's arguments lead into `legacy`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvd_detect.legacy.flags import Flags, is_pipeline
from hvd_detect.training.request import Paths, Request, make_request

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World


def request_for(
    config: str | None,
    data: Paths,
    val: Paths,
    output: str | None,
    overrides: Sequence[str],
    profile: bool = False,
    flags: Flags | None = None,
) -> Request:
    if not (flags or (config and is_pipeline(config))):
        return make_request(config, data, val, output, overrides, profile)
    from hvd_detect.legacy.command_line import translate_request

    return translate_request(config, data, val, output, overrides, profile, flags or {})


def fit_to_ranks(request: Request, world: "World") -> Request:
    """Fits an old job's batch and schedule to the ranks. Ours are the plan's to settle."""
    if type(request) is Request:
        return request
    from hvd_detect.legacy.command_line import TranslatedRequest

    assert isinstance(request, TranslatedRequest)
    if world.elastic_job:
        # A rank that joins later meets the others only in training, and any may become rank 0.
        return request.fitted_by(request.fit(world.size, quietly=not world.is_chief))
    return request.fitted_by(world.from_chief(lambda: request.fit(world.size), "reading the data"))
