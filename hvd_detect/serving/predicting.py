"""Runs a checkpoint over images. The ranks predict and draw; rank 0 alone writes."""

import json
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from hvd_detect import console
from hvd_detect.config.loading import Settings
from hvd_detect.data.example import Split
from hvd_detect.data.images import upright_pixels
from hvd_detect.data.loading.canvas import Canvases
from hvd_detect.data.problems import DataError
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError, RunError
from hvd_detect.evaluation.inference import batch_size, fixed_batches
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.progress_bar import progress_bar
from hvd_detect.serving import prediction_files
from hvd_detect.serving.drawing import draw, draw_classes
from hvd_detect.serving.image_lists import list_images, skipped
from hvd_detect.serving.prediction_files import LISTING, PICTURES
from hvd_detect.serving.predictor import Predictor, Prepared
from hvd_detect.stored.checkpoints import State
from hvd_detect.stored.trained import Trained

LEAST_LISTED = 0.05
_TOP_CLASSES = 5


class Job(NamedTuple):
    run: Path | Trained
    images: Sequence[str]
    output: Path
    threshold: float | None  # for drawing; None draws nothing
    best: bool = False
    overrides: Settings | None = None


class _Image(NamedTuple):
    name: str
    pixels: np.ndarray
    prepared: Prepared


class _Result(NamedTuple):
    entries: list[dict[str, Any]]
    picture: bytes | None


def predict_images(job: Job, world: World) -> None:
    require_same_software(world)
    world.check_devices()
    lowest = LEAST_LISTED if job.threshold is None else min(LEAST_LISTED, job.threshold)
    least = {"model.detections.min_score": lowest}
    trained = world.from_chief(
        lambda: Trained.read(job.run, job.best, least | (job.overrides or {}))
    )
    split = world.from_chief(lambda: _list_images(job), "listing images")
    state, model = trained.state, trained.new_model()
    trained.restore_on_all_ranks(model, world)
    size = batch_size(state.config.data, world)
    predictor = Predictor(model, state, size)
    canvases = Canvases(split.examples.sizes, state.config.data, predictor.canvases)
    batches = [each.tolist() for each in fixed_batches(canvases, size)]
    # Every rank takes part in each round, with an empty batch once it has none left.
    batches += [[]] * (-len(batches) % world.size)
    with ExitStack() as stack:
        writers = [stack.enter_context(_writing(job, split, world))] if world.is_chief else []
        pool = stack.enter_context(ThreadPoolExecutor(world.placement.threads))
        for images in _read_ahead(batches[world.rank :: world.size], split, predictor, pool):
            read = {index: x for index, x in images.items() if isinstance(x, _Image)}
            results: dict[int, _Result | str]
            results = {index: x for index, x in images.items() if isinstance(x, str)}
            with world.doing("predicting"):
                found = predictor.predict([image.prepared for image in read.values()])
                for (index, image), prediction in zip(read.items(), found, strict=True):
                    results[index] = _result(image, prediction, state, job.threshold)
            gathered = [each for part in world.gather(results) for each in part.items()]
            for writer in writers:
                writer.add(gathered)


def _list_images(job: Job) -> Split:
    split = list_images(job.images, job.output / PICTURES)
    drawn = () if job.threshold is None else split.examples.ids
    prediction_files.refuse_other_files(job.output, prediction_files.picture_names(drawn))
    return split


def _read_ahead(
    batches: list[list[int]], split: Split, predictor: Predictor, pool: ThreadPoolExecutor
) -> Iterator[dict[int, _Image | str]]:
    """Each batch's images, or why one cannot be read. The next batch is read meanwhile."""

    def read(index: int) -> _Image | str:
        example = split.examples[index]
        try:
            pixels = upright_pixels(example.name)
        except DataError as error:
            return str(error)
        return _Image(example.id, pixels, predictor.prepare(pixels))

    submitted = ({index: pool.submit(read, index) for index in batch} for batch in [*batches, []])
    for current, _ in pairwise(submitted):
        yield {index: future.result() for index, future in current.items()}


def _result(image: _Image, found: Prediction, state: State, threshold: float | None) -> _Result:
    is_classifier, entries = state.targets == "classes", []
    listed = min(_TOP_CLASSES, state.config.model.detections.limit) if is_classifier else None
    for slot, score in enumerate(found.scores[:listed].tolist()):
        entry: dict[str, Any] = {"file_name": image.name}
        entry |= {"category": state.classes[found.labels[slot]], "score": round(score, 5)}
        if not is_classifier:
            x0, y0, x1, y1 = found.boxes[slot].tolist()
            entry["bbox"] = [round(x, 2) for x in (x0, y0, x1 - x0, y1 - y0)]
        if found.masks:
            rle = found.masks[slot]
            entry["segmentation"] = rle | {"counts": rle["counts"].decode()}
        entries.append(entry)
    if threshold is None:
        return _Result(entries, None)
    picture = Image.fromarray(image.pixels)
    if is_classifier:
        picture = draw_classes(picture, found, state.classes)
    else:
        picture = draw(picture, found, state.classes, threshold, largest_side=1600)
    return _Result(entries, prediction_files.encoded(picture))


class _Writer:
    def __init__(self, pictures: Path, split: Split, progress: tqdm) -> None:
        self._pictures, self._progress = pictures, progress
        # One line of JSON for each detection, by image.
        self.lines: dict[int, list[str]] = {}
        self._name_of = prediction_files.picture_names(split.examples.ids)

    def add(self, results: list[tuple[int, _Result | str]]) -> None:
        for index, result in results:
            if isinstance(result, str):
                with self._progress.external_write_mode():
                    console.warn(skipped(result))
                continue
            self.lines[index] = [json.dumps(entry) for entry in result.entries]
            if result.picture:
                self._pictures.mkdir(exist_ok=True)
                (self._pictures / self._name_of[index]).write_bytes(result.picture)
        self._progress.update(len(results))


@contextmanager
def _writing(job: Job, split: Split, world: World) -> Iterator[_Writer]:
    if job.output.is_file():
        raise InputError(f"--output {job.output} is a file. Give a folder.")
    listing, draft = job.output / LISTING, job.output / ".detections.partial"
    try:
        job.output.mkdir(parents=True, exist_ok=True)
        with progress_bar(world.size == 1, total=len(split.examples), unit=" images") as progress:
            yield (writer := _Writer(job.output / PICTURES, split, progress))
        if not writer.lines:
            raise InputError(f"{split.source} holds no image that can be read.")
        lines = [line for index in sorted(writer.lines) for line in writer.lines[index]]
        draft.write_text(prediction_files.listing_text(lines))
        draft.replace(listing)
    except OSError as error:
        raise RunError(
            f"cannot write to {job.output}: {error.strerror or error}. Make room or allow writing."
        ) from error
    console.say(f"\ndetections  {listing} ({len(lines)} in {len(writer.lines)} images)")
    if job.threshold is not None:
        console.say(f"pictures    {job.output / PICTURES}")
