"""Turns a command's arguments into a request to train. Only an old job is translated."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hvd_detect.od_api.flags import Flags, is_pipeline
from hvd_detect.training.planning.request import Paths, Request, make_request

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
    """Makes the request for one of our configs, or translates a pipeline config or old flags."""
    if flags or (config and is_pipeline(config)):
        from hvd_detect.cli.old_jobs.training import translate_request

        return translate_request(config, data, val, output, overrides, profile, flags or {})
    return make_request(config, data, val, output, overrides, profile)


def fit_to_ranks(request: Request, world: "World") -> Request:
    """Fits an old job's batch and schedule to the ranks. Any other request stays as it is."""
    if type(request) is Request:
        return request
    from hvd_detect.cli.old_jobs.training import TranslatedRequest

    assert isinstance(request, TranslatedRequest)
    if world.elastic_job:
        # A rank that joins later meets the others only in training, and any may become rank 0.
        fit = request.fit(world.size, quietly=not world.is_chief)
    else:
        fit = world.from_chief(lambda: request.fit(world.size), "reading the data")
    return request.fitted_by(fit)
