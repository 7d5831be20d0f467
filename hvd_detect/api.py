"""The Python API. Importing it is quick; TensorFlow starts with the first call.

from hvd_detect import api

run = api.train("auto_small", "my_data", "runs/mine", {"train.epochs": 20})
for found in api.load(run)("photo.jpg"):
    print(found.category, found.score, found.box)
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from hvd_detect.cli.entry import fit_to_ranks, model_at, request_for
from hvd_detect.config import extensions
from hvd_detect.config.loading import make_config, parse_adjustments
from hvd_detect.data.images import upright_pixels
from hvd_detect.distributed.launch import read_launch
from hvd_detect.distributed.preemption import listen
from hvd_detect.distributed.startup import start_world_for
from hvd_detect.errors import InputError, RunError
from hvd_detect.system.quiet_tensorflow import tensorflow

if TYPE_CHECKING:
    from hvd_detect.config.loading import Settings
    from hvd_detect.distributed.world import World
    from hvd_detect.evaluation.predictions import Prediction
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.serving.exported import Exported

__all__ = ["Detection", "InputError", "Predictor", "RunError"]
__all__ += ["check_model", "evaluate", "export", "load", "train"]

_Path = str | os.PathLike[str]
_Image = _Path | Image.Image | np.ndarray
_Images = list[_Image] | tuple[_Image, ...]
_LARGEST_BATCH = 32
_worlds: list["World"] = []


@dataclass(frozen=True, eq=False)
class Detection:
    """An object in an image. A classifier gives one for each class, which covers the image."""

    category: str
    score: float
    box: tuple[float, float, float, float]  # x0, y0, x1, y1, in the upright image's pixels
    mask: np.ndarray | None = None  # [height, width], bool; from a model with masks
    keypoints: np.ndarray | None = None  # [keypoints, 3]: x, y and a score; from a model with those


class Predictor:
    """A trained model, as `load` gives it.

    `classes` and `keypoints` hold their names, and `threshold` is the score of its best F1.
    """

    def __init__(
        self, model: "StoredModel | Exported", overrides: "Settings | None" = None
    ) -> None:
        from hvd_detect.evaluation.thresholds import USUAL_THRESHOLD
        from hvd_detect.inference.predictor import ModelPredictor
        from hvd_detect.serving.exported import Exported

        if isinstance(model, Exported):
            state = model.read_state(overrides)
            self._predictor = model.open(state)
        else:
            state = model.state
            self._predictor = ModelPredictor(model.load_model(), state.config, state.canvas)
        self._takes_any_batch, stored = not isinstance(model, Exported), model.threshold
        self.keypoints = state.config.model.keypoints.names or ()
        self.classes, self.threshold = state.classes, USUAL_THRESHOLD if stored is None else stored

    @overload
    def __call__(self, image: _Image, threshold: float = ...) -> list[Detection]: ...
    @overload
    def __call__(self, image: _Images, threshold: float = ...) -> list[list[Detection]]: ...
    def __call__(
        self, image: _Image | _Images, threshold: float = 0.05
    ) -> list[Detection] | list[list[Detection]]:
        """The detections, best first, down to `threshold` or model.detections.min_score.

        An array is uint8 RGB, [height, width, 3]. A list of images is run as one batch, and gives
        a list of detections for each.
        """
        images = image if isinstance(image, list | tuple) else [image]
        prepared = [self._predictor.prepare(upright_pixels(each)) for each in images]
        if self._takes_any_batch:
            # Each size of batch is compiled once, so there are few.
            tiles = max(sum(len(each.windows) for each in prepared), 1)
            self._predictor.batch_size = min(1 << (tiles - 1).bit_length(), _LARGEST_BATCH)
        found = [self._detections(x, threshold) for x in self._predictor.predict(prepared)]
        return found if images is image else found[0]

    def _detections(self, found: "Prediction", threshold: float) -> list[Detection]:
        return [
            Detection(
                self.classes[found.labels[slot]],
                float(found.scores[slot]),
                tuple(found.boxes[slot].tolist()),
                coco_mask.decode(found.masks[slot]).astype(bool) if found.masks else None,
                None if found.keypoints is None else found.keypoints[slot],
            )
            for slot in np.flatnonzero(found.scores >= threshold)
        ]


def load(
    run: _Path,
    settings: Mapping[str, object] | None = None,
    best: bool = False,
    *,
    allow_import: Iterable[str] = (),
) -> Predictor:
    """Loads a run's last checkpoint, its `best`, or a checkpoint's folder, without Horovod.

    `run` may also be "pretrained:NAME", an exported file, or another library's detector.

    `settings` are those that may change after training, such as "model.detections.limit".
    `allow_import` lists the modules of the run's own model or backbone that may be imported.
    """
    _allow(allow_import)
    overrides = parse_adjustments(_as_overrides(settings))
    tensorflow()
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.serving.exported import Exported

    if exported := Exported.at(path := Path(run).expanduser()):
        exported.refuse_adjustments(overrides, best)
        return Predictor(exported, overrides)
    return Predictor(StoredModel.read(model_at(path), best, overrides))


def evaluate(
    run: _Path,
    data: _Path | None = None,
    settings: Mapping[str, object] | None = None,
    best: bool = False,
    *,
    voc: bool = False,
    plots: _Path | None = None,
    report: _Path | None = None,
    threshold: float | None = None,
    allow_import: Iterable[str] = (),
) -> dict[str, Any]:
    """Scores a model as the command does, and returns what `--json` would print.

    If a launcher started the script, every rank calls it, and they share the images.
    """
    _allow(allow_import)
    overrides, world = parse_adjustments(_as_overrides(settings)), _world_for({})
    from hvd_detect.evaluation.extras import Extras
    from hvd_detect.evaluation.scoring import Scoring, score_all

    extras = Extras(voc, Path(plots).expanduser() if plots else None, threshold)
    page = Path(report).expanduser() if report else None
    path = None if data is None else str(data)
    job = Scoring([Path(run).expanduser()], path, best, overrides, extras, page)
    (scores,) = score_all(job, model_at, world)
    return scores


def export(
    run: _Path,
    format: Literal["saved_model", "onnx", "litert"],
    output: _Path,
    settings: Mapping[str, object] | None = None,
    best: bool = False,
    *,
    batch: int | Literal["any"] | None = None,
    size: tuple[int, int] | None = None,
    nms: bool = True,
    int8: bool = False,
    encoded_input: bool = False,
    images: _Path | None = None,
    allow_import: Iterable[str] = (),
) -> Path:
    """Exports and checks a model as the command does, and returns `output`.

    `size` is a height and a width. If a launcher started the script, every rank calls it.
    """
    _allow(allow_import)
    overrides, world = parse_adjustments(_as_overrides(settings), ("model.",)), _world_for({})
    from hvd_detect.runs.stored_model import StoredModel
    from hvd_detect.serving import exporting
    from hvd_detect.serving.exported import Exported

    target = Exported(format, Path(output).expanduser().absolute())

    def write() -> None:
        trained = StoredModel.read(model_at(Path(run).expanduser()), best, overrides)
        static = exporting.static_shape(trained.state, batch, size, nms)
        folder = None if images is None else str(images)
        exporting.export(trained, target, folder, int8, encoded_input, static)

    world.from_chief(write, "exporting")
    return target.path


def train(
    config: _Path | None,
    data: _Path | Sequence[_Path],
    output: _Path,
    settings: Mapping[str, object] | None = None,
    *,
    allow_import: Iterable[str] = (),
) -> Path:
    """Trains as the command does, on every rank if a launcher started the script. Returns the run.

    Under a launcher, call it before anything runs a TensorFlow op, since it chooses the GPU.
    Where a setting takes module:name, `settings` may hold the object itself.
    A list as `data` joins several datasets. A pretrained "model.init_from" needs no `config`.
    """
    _allow(allow_import)
    paths = [str(each) for each in data] if isinstance(data, list | tuple) else [str(data)]
    name = None if config is None else str(config)
    request = request_for(name, paths, None, str(output), _as_overrides(settings))
    world = _world_for(request.settings)
    from hvd_detect.training import job

    job.train(fit_to_ranks(request, world), world)
    return request.output


def check_model(config: _Path, settings: Mapping[str, object] | None = None) -> None:
    """Checks that a config's model, losses and transforms learn the same on any number of ranks.

    It raises an `InputError` that names each way in which they do not. It needs no data, and
    downloads nothing.
    """
    request = request_for(str(config), None, None, None, _as_overrides(settings))
    # The devices can be chosen only before the first op, and a training may follow.
    _world_for(request.settings)
    from hvd_detect.diagnostics.check_model import check_contract

    check_contract(make_config(request.settings))


def _world_for(settings: Mapping[str, object]) -> "World":
    if not _worlds:
        # A single process may be a notebook, whose signals are not ours to take.
        if read_launch().needs_horovod:
            listen()
        _worlds.append(start_world_for(settings))
    return _worlds[0]


def _allow(modules: Iterable[str]) -> None:
    extensions.allow([modules] if isinstance(modules, str) else modules)


def _as_overrides(settings: Mapping[str, object] | None) -> list[str]:
    names: set[str] = set()

    def text(key: str, value: object) -> str:
        if isinstance(value, list | tuple):
            return f"[{','.join(text(key, item) for item in value)}]"
        if key in extensions.KEYS and not isinstance(value, str | None):
            return extensions.register(value, names)
        return str(value)

    return [f"{key}={text(key, value)}" for key, value in (settings or {}).items()]
