"""Runs a model over images and videos. The ranks predict; rank 0 alone writes."""

import shlex
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from hvd_detect.config.loading import Settings
from hvd_detect.data.example import Split
from hvd_detect.data.images import upright_pixels
from hvd_detect.data.loading.canvas import Canvases, Size
from hvd_detect.data.problems import DataError
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError, RunError
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.thresholds import USUAL_THRESHOLD
from hvd_detect.inference import draft_labels, prediction_files
from hvd_detect.inference.drawing import draw, draw_classes
from hvd_detect.inference.image_lists import Inputs, list_inputs, skipped
from hvd_detect.inference.prediction_files import (
    LABELS,
    LISTING,
    PICTURES,
    VIDEOS,
    Listing,
    unique_names,
)
from hvd_detect.inference.predictor import ModelPredictor, Predictor, Prepared
from hvd_detect.inference.splits import batch_size, fixed_batches
from hvd_detect.inference.videos import Frame, Video, writing_video
from hvd_detect.runs.checkpoints import State
from hvd_detect.runs.stored_model import StoredModel
from hvd_detect.serving.exported import Exported
from hvd_detect.system import console
from hvd_detect.system.output_files import scratch_folder
from hvd_detect.system.progress_bar import progress_bar

LEAST_LISTED = 0.05
_LARGEST_PICTURE, _LARGEST_TILED_PICTURE = 1600, 6000


class Job(NamedTuple):
    run: Path | StoredModel
    inputs: Sequence[str]
    output: Path
    threshold: float | None = None  # for pictures and labels, in place of the model's own
    best: bool = False
    overrides: Settings | None = None
    pictures: bool = True
    labels: str | None = None  # their format


class _Result(NamedTuple):
    size: Size
    found: Prediction
    picture: bytes | None


def predict_all(job: Job, world: World) -> None:
    require_same_software(world)
    world.check_devices()
    model, state, threshold = world.from_chief(lambda: _read_model(job))
    inputs = world.from_chief(lambda: _list_inputs(job, state), "listing images")
    if isinstance(model, Exported):
        predictor = model.open(state)
    else:
        model.restore_on_all_ranks(built := model.new_model(), world)
        size = batch_size(state.config.data, world)
        predictor = ModelPredictor(built, state.config, state.canvas, size)
    try:
        with ExitStack() as stack:
            _Predicting(job, predictor, state, threshold, world, stack).run(inputs)
    except OSError as error:
        raise RunError(
            f"cannot write to {job.output}: {error.strerror or error}. Make room or allow writing."
        ) from error


def _read_model(job: Job) -> tuple[Exported | StoredModel, State, float]:
    overrides = job.overrides or {}
    found = (isinstance(job.run, Path) and Exported.at(job.run)) or StoredModel.of(
        job.run, job.best
    )
    choices = job.threshold, found.threshold, USUAL_THRESHOLD
    threshold = next(each for each in choices if each is not None)
    if isinstance(found, Exported):
        found.refuse_adjustments(overrides, job.best)
        state = found.read_state(overrides)
        if threshold < (least_score := state.config.model.detections.min_score):
            console.warn(
                f"this file gives no score under {least_score:g}. For those, export it with "
                "a lower model.detections.min_score."
            )
        return found, state, threshold
    least = {"model.detections.min_score": min(LEAST_LISTED, threshold)}
    trained = StoredModel.read(found, False, least | overrides)
    return trained, trained.state, threshold


def _list_inputs(job: Job, state: State) -> Inputs:
    if job.output.is_file():
        raise InputError(f"--output {job.output} is a file. Give a folder.")
    if job.labels:
        draft_labels.refuse_what_cannot_work(job.output / LABELS, state)
    inputs = list_inputs(job.inputs, job.output)
    if job.labels and inputs.videos:
        console.warn("--labels is for images. A video's detections are only in detections.json.")
    names = _drawn_names(inputs) if job.pictures else ([], [])
    prediction_files.refuse_other_files(job.output, *names)
    return inputs


def _drawn_names(inputs: Inputs) -> tuple[list[str], list[str]]:
    videos = list(map(str, inputs.videos))
    return unique_names(inputs.images.examples.ids, ".jpg"), unique_names(videos, ".mp4")


class _Predicting:
    """Every rank takes part in each round, with an empty batch once it has none left."""

    def __init__(
        self,
        job: Job,
        predictor: Predictor,
        state: State,
        threshold: float,
        world: World,
        stack: ExitStack,
    ) -> None:
        self._job, self._predictor, self._state, self._world = job, predictor, state, world
        self._threshold = threshold
        self._batch_size = 1 if state.config.data.tile else predictor.batch_size
        self._pool = stack.enter_context(ThreadPoolExecutor(world.placement.threads))
        if world.is_chief:
            job.output.mkdir(parents=True, exist_ok=True)
            self._scratch = stack.enter_context(scratch_folder(job.output))
            self._file = stack.enter_context((self._scratch / LISTING).open("w"))
            self._listing = Listing(self._file, state)

    def run(self, inputs: Inputs) -> None:
        pictures, videos = _drawn_names(inputs)
        images = self._images(inputs.images, pictures) if pictures else {}
        frames = sum(map(self._video, inputs.videos, videos))
        if not self._world.is_chief:
            return
        if not (images or frames):
            raise InputError(f"{inputs.images.source} holds no image that can be read.")
        job, counts = self._job, {"image": len(images), "frame": frames}
        self._listing.finish()
        self._file.close()
        (self._scratch / LISTING).replace(job.output / LISTING)
        within = " and ".join(console.counted(n, noun) for noun, n in counts.items() if n)
        lines = [f"detections  {job.output / LISTING} ({self._listing.count} in {within})"]
        lines += [f"pictures    {job.output / PICTURES}"] if job.pictures and images else []
        lines += [f"videos      {job.output / VIDEOS}"] if job.pictures and frames else []
        if job.labels and images:
            with self._world.doing("writing the labels"):
                lines.append(self._write_labels(images, job.labels))
        if (job.pictures or job.labels) and self._state.targets != "classes":
            lines.append(f"threshold   {self._threshold:g}; --threshold sets another")
        console.say("\n" + "\n".join(lines))

    def _images(self, split: Split, names: list[str]) -> dict[str, _Result]:
        """On rank 0, the result of each image that could be read, by its path."""
        world, results = self._world, {}
        with progress_bar(world.size == 1, total=len(split.examples), unit=" images") as progress:
            for images in self._read_ahead(split):
                read = {index: x for index, x in images.items() if not isinstance(x, str)}
                local: dict[int, _Result | str]
                local = {index: x for index, x in images.items() if isinstance(x, str)}
                with world.doing("predicting"):
                    found = self._predictor.predict([prepared for _, prepared in read.values()])
                    for (index, (pixels, _)), each in zip(read.items(), found, strict=True):
                        drawn = self._drawn(pixels, each) if self._job.pictures else None
                        picture = prediction_files.encoded(drawn) if drawn else None
                        local[index] = _Result((pixels.shape[0], pixels.shape[1]), each, picture)
                gathered = [each for part in world.gather(local) for each in part.items()]
                for index, result in gathered if world.is_chief else ():
                    progress.update()
                    if isinstance(result, str):
                        with progress.external_write_mode():
                            console.warn(skipped(result))
                        continue
                    results[index] = result._replace(picture=None)
                    if result.picture:
                        (self._job.output / PICTURES).mkdir(exist_ok=True)
                        (self._job.output / PICTURES / names[index]).write_bytes(result.picture)
        by_path = {split.examples.ids[index]: results[index] for index in sorted(results)}
        for path, result in by_path.items():
            self._listing.add({"file_name": path}, result.found)
        return by_path

    def _read_ahead(self, split: Split) -> Iterator[dict[int, tuple[np.ndarray, Prepared] | str]]:
        """Each batch's images, or why one cannot be read. The next batch is read meanwhile."""

        def read(index: int) -> tuple[np.ndarray, Prepared] | str:
            try:
                pixels = upright_pixels(split.examples[index].name)
            except DataError as error:
                return str(error)
            return pixels, self._predictor.prepare(pixels)

        world, data = self._world, self._state.config.data
        canvases = Canvases(split.examples.sizes, data, self._predictor.canvases)
        batches = [each.tolist() for each in fixed_batches(canvases, self._batch_size)]
        batches += [[]] * (-len(batches) % world.size)
        own: list[list[int]] = [*batches[world.rank :: world.size], []]
        submitted = ({index: self._pool.submit(read, index) for index in batch} for batch in own)
        for current, _ in pairwise(submitted):
            yield {index: future.result() for index, future in current.items()}

    def _video(self, path: Path, name: str) -> int:
        """Returns the number of frames."""
        world, video, count = self._world, Video(path), 0
        with ExitStack() as stack:
            progress = stack.enter_context(progress_bar(world.size == 1, unit=" frames"))
            writer = None
            if world.is_chief and self._job.pictures:
                writer = stack.enter_context(writing_video(self._scratch / name, video))
            for frames, predictions in self._rounds(video):
                for frame, found in zip(frames, predictions, strict=True) if world.is_chief else ():
                    source = {"file_name": str(path), "frame": frame.number}
                    self._listing.add(source | {"time": round(frame.time, 4)}, found)
                    if writer:
                        writer.add(self._drawn(frame.pixels, found), frame.time)
                progress.total, count = video.length or None, count + len(frames)
                progress.update(len(frames))
        if world.is_chief and (video.fault or not count):
            console.warn(video.fault or f"{path} has no frames. It is skipped.")
        if writer and count:
            (self._job.output / VIDEOS).mkdir(exist_ok=True)
            (self._scratch / name).replace(self._job.output / VIDEOS / name)
        return count

    def _rounds(self, video: Video) -> Iterator[tuple[list[Frame], list[Prediction]]]:
        """Each rank decodes every frame, since a frame follows from those before it."""
        world, size, rest = self._world, self._batch_size, iter(video)
        while True:
            with world.doing("predicting"):
                frames = list(islice(rest, size * world.size))
                own = [each.pixels for each in frames[world.rank * size :][:size]]
                found = self._predictor.predict(list(self._pool.map(self._predictor.prepare, own)))
            counts, parts = zip(*world.gather((len(frames), found)), strict=True)
            if len(set(counts)) > 1:
                raise InputError(f"{video.path} is not the same on every host. Copy it to each.")
            if not frames:
                return
            yield frames, [each for part in parts for each in part]

    def _drawn(self, pixels: np.ndarray, found: Prediction) -> Image.Image:
        picture, state = Image.fromarray(pixels), self._state
        if state.targets == "classes":
            return draw_classes(picture, found, state.classes)
        largest = _LARGEST_TILED_PICTURE if state.config.data.tile else _LARGEST_PICTURE
        edges = state.config.model.keypoints.edges
        return draw(picture, found, state.classes, self._threshold, largest, edges=edges)

    def _write_labels(self, images: dict[str, _Result], format: str) -> str:
        drafts = {
            path: (size, found.where(found.scores >= self._threshold))
            for path, (size, found, _) in images.items()
        }
        scratch, folder = self._scratch / LABELS, self._job.output / LABELS
        draft_labels.write_labels(drafts, self._state, format, self._threshold, scratch)
        scratch.rename(folder)
        return f"labels      correct them, then train with --data {shlex.quote(str(folder))}"
