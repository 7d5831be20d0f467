"""From a command's arguments to its work. Only an old job or a zoo's model leads into `legacy`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from hvd_detect.od_api.flags import Flags, is_pipeline
from hvd_detect.training.planning.request import Paths, Request, make_request

if TYPE_CHECKING:
    from hvd_detect.distributed.world import World
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.weights.pretrained.zoo import Architecture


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
        request = make_request(config, data, val, output, overrides, profile)
        return replace(request, read_pipeline=_read_pipeline)
    from hvd_detect.cli.old_jobs.training import translate_request

    request = translate_request(config, data, val, output, overrides, profile, flags or {})
    return replace(request, read_pipeline=_read_pipeline)


def model_at(run: Path) -> "Path | StoredModel":
    """What a command's RUN names: another library's detector, or else a path of ours."""
    from hvd_detect.weights.pretrained.opening import is_published, open_published

    return open_published(run, _read_pipeline).as_trained() if is_published(run) else run


def _read_pipeline(path: Path) -> "Architecture":
    from hvd_detect.od_api.zoo_model import read_architecture

    return read_architecture(path)


def fit_to_ranks(request: Request, world: "World") -> Request:
    """Fits an old job's batch and schedule to the ranks. Ours are the plan's to settle."""
    if type(request) is Request:
        return request
    from hvd_detect.cli.old_jobs.training import TranslatedRequest

    assert isinstance(request, TranslatedRequest)
    if world.elastic_job:
        # A rank that joins later meets the others only in training, and any may become rank 0.
        return request.fitted_by(request.fit(world.size, quietly=not world.is_chief))
    return request.fitted_by(world.from_chief(lambda: request.fit(world.size), "reading the data"))
