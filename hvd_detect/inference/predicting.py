"""The work of the `predict` command. All ranks predict, and rank 0 alone writes."""

import json
import shlex
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from tqdm import tqdm

from hvd_detect.config.loading import Settings
from hvd_detect.data.example import Split
from hvd_detect.data.loading.canvas import Canvases, Size
from hvd_detect.data.problems import DataError
from hvd_detect.data.videos import Frame, Video
from hvd_detect.distributed.agreement import require_same_software
from hvd_detect.distributed.world import World
from hvd_detect.errors import InputError, RunError
from hvd_detect.inference import draft_labels, worth_labelling
from hvd_detect.inference.drawing import draw_found
from hvd_detect.inference.image_lists import Inputs, list_inputs
from hvd_detect.inference.opened_model import OpenedModel, Opener, open_checkpoint
from hvd_detect.inference.prediction import USUAL_THRESHOLD, Prediction
from hvd_detect.inference.prediction_files import (
    LABELS,
    LISTING,
    PICTURES,
    SUMMARY,
    VIDEOS,
    Listing,
    as_marked_jpeg,
    refuse_other_files,
    unique_names,
)
from hvd_detect.inference.predictor import Predictor, Prepared, fixed_batches, size_of
from hvd_detect.inference.videos import writing_video
from hvd_detect.runs.checkpoints import State
from hvd_detect.system import console
from hvd_detect.system.output_files import MARK, scratch_folder
from hvd_detect.system.progress_bar import progress_bar


class Job(NamedTuple):
    """What the user has asked `predict` to do."""

    run: Path
    inputs: Sequence[str]
    output: Path
    threshold: float | None = None  # for pictures and labels, in place of the model's own
    best: bool = False
    overrides: Settings | None = None
    pictures: bool = True
    labels: str | None = None  # the format in which to draft labels
    keep: int | None = None  # how many images to draft labels for, in place of all


class _Image(NamedTuple):
    pixels: np.ndarray
    prepared: Prepared


class _Result(NamedTuple):
    size: Size
    found: Prediction
    jpeg: bytes | None  # the drawn picture
    colours: np.ndarray | None  # by which images that look alike are known


def predict_all(job: Job, world: World, open_model: Opener = open_checkpoint) -> None:
    """Runs the model on the job's images and videos, and writes the results."""
    require_same_software(world)
    world.check_devices()
    model, threshold = world.from_chief(lambda: _open(job, open_model), "fetching the weights")
    inputs = world.from_chief(lambda: _list_inputs(job, model.state), "listing images")
    predictor = model.load_predictor(world)
    try:
        with ExitStack() as stack:
            _Predicting(job, inputs, predictor, model.state, threshold, world, stack).run()
    except OSError as error:
        raise RunError(
            f"cannot write to {job.output}: {error.strerror or error}. Make room or allow writing."
        ) from error


def _open(job: Job, open_model: Opener) -> tuple[OpenedModel, float]:
    """Returns the model, and the least score of a detection in the pictures and labels."""
    model = open_model(job.run, job.best)
    threshold = job.threshold
    if threshold is None:
        threshold = model.threshold
    if threshold is None:
        threshold = USUAL_THRESHOLD
    return model.for_predicting(job.overrides or {}, threshold), threshold


def _list_inputs(job: Job, state: State) -> Inputs:
    """Finds the images and videos, and makes sure that their results replace nothing."""
    if job.output.is_file():
        raise InputError(f"--output {job.output} is a file. Give a folder.")
    if job.labels:
        draft_labels.refuse_what_cannot_work(job.output / LABELS, state)
    inputs = list_inputs(job.inputs, with_videos=True, output=job.output)
    if job.labels and inputs.videos:
        console.warn("--labels is for images. A video's detections are only in detections.json.")
    if job.pictures:
        refuse_other_files(job.output, _picture_names(inputs), _video_names(inputs))
    else:
        refuse_other_files(job.output, pictures=[], videos=[])
    return inputs


def _picture_names(inputs: Inputs) -> list[str]:
    return unique_names(inputs.images.examples.ids, ".jpg")


def _video_names(inputs: Inputs) -> list[str]:
    return unique_names([str(path) for path in inputs.videos], ".mp4")


class _Predicting:
    """One rank's part in a job.

    The ranks go through the inputs in rounds of one batch each. Every rank takes part in each
    round, with an empty batch once it has none left.
    """

    def __init__(
        self,
        job: Job,
        inputs: Inputs,
        predictor: Predictor,
        state: State,
        threshold: float,
        world: World,
        stack: ExitStack,
    ) -> None:
        self._job = job
        self._inputs = inputs
        self._skipped = inputs.skipped
        self._predictor = predictor
        self._state = state
        self._threshold = threshold
        self._world = world
        self._pool = stack.enter_context(ThreadPoolExecutor(world.placement.threads))
        if world.is_chief:
            job.output.mkdir(parents=True, exist_ok=True)
            self._scratch = stack.enter_context(scratch_folder(job.output))
            self._listing_file = stack.enter_context((self._scratch / LISTING).open("w"))
            self._listing = Listing(self._listing_file, state)

    def run(self) -> None:
        inputs = self._inputs
        images = self._predict_images(inputs.images, _picture_names(inputs))
        frames = 0
        for path, name in zip(inputs.videos, _video_names(inputs), strict=True):
            frames += self._predict_video(path, name)
        if not self._world.is_chief:
            return
        if not (images or frames):
            raise InputError(f"{inputs.images.source} holds no image that can be read.")
        self._listing.finish()
        self._listing_file.close()
        self._write_summary(len(images), frames)
        for name in (LISTING, SUMMARY):
            (self._scratch / name).replace(self._job.output / name)
        if self._job.labels and images:
            with self._world.doing("writing the labels"):
                self._write_labels(images, self._job.labels)
        console.say("\n" + self._closing_table(len(images), frames))

    def _write_summary(self, images: int, frames: int) -> None:
        summary = {
            "comment": MARK,
            "images": images,
            "frames": frames,
            "detections": self._listing.count,
            "threshold": self._threshold,
            **self._skipped.as_json(),
        }
        (self._scratch / SUMMARY).write_text(json.dumps(summary, indent=1) + "\n")

    def _closing_table(self, images: int, frames: int) -> str:
        job = self._job
        counts = []
        if images:
            counts.append(console.counted(images, "image"))
        if frames:
            counts.append(console.counted(frames, "frame"))
        found = f"{self._listing.count} in {' and '.join(counts)}"
        rows = [("detections", f"{job.output / LISTING} ({found})")]
        if self._skipped.reasons:
            count = console.counted(len(self._skipped.reasons), "file")
            rows.append(("skipped", f"{job.output / SUMMARY} ({count}, in whole or in part)"))
        if job.pictures and images:
            rows.append(("pictures", str(job.output / PICTURES)))
        if job.pictures and frames:
            rows.append(("videos", str(job.output / VIDEOS)))
        if job.labels and images:
            folder = shlex.quote(str(job.output / LABELS))
            which = "them"
            if job.keep and job.keep < images:
                kept = console.counted(job.keep, "image")
                which = f"the drafts of the {kept} most worth labelling"
            rows.append(("labels", f"correct {which}, then train with --data {folder}"))
        if (job.pictures or job.labels) and self._state.targets != "classes":
            rows.append(("threshold", f"{self._threshold:g}; --threshold sets another"))
        return console.table(rows, text_columns=2)

    def _predict_images(self, split: Split, picture_names: list[str]) -> dict[str, _Result]:
        """Returns, on rank 0, the result of each image that could be read, by its path."""
        if not len(split.examples):
            return {}
        world = self._world
        results = {}
        with self._progress_bar(total=len(split.examples), unit=" images") as progress:
            for batch in self._read_ahead(split):
                of_ranks = world.gather(self._predict_batch(batch))
                if not world.is_chief:
                    continue
                for index, result in chain.from_iterable(each.items() for each in of_ranks):
                    progress.update()
                    if isinstance(result, str):
                        with progress.external_write_mode():
                            self._skipped.add_image(split.examples.ids[index], result)
                        continue
                    if result.jpeg:
                        (self._scratch / picture_names[index]).write_bytes(result.jpeg)
                        self._publish(picture_names[index], PICTURES)
                    results[index] = result._replace(jpeg=None)
        by_path = {split.examples.ids[index]: results[index] for index in sorted(results)}
        for path, result in by_path.items():
            self._listing.add({"file_name": path}, result.found)
        return by_path

    def _read_ahead(self, split: Split) -> Iterator[dict[int, _Image | str]]:
        """Yields this rank's batches: by its index, each image or why it cannot be read."""

        def read(index: int) -> _Image | str:
            try:
                pixels = self._predictor.read(split.examples[index].name)
            except DataError as error:
                return error.problem.message
            return _Image(pixels, self._predictor.prepare(pixels))

        world = self._world
        canvases = Canvases(split.examples.sizes, self._state.config.data, self._predictor.canvases)
        batches: list[list[int]] = [
            batch.tolist() for batch in fixed_batches(canvases, self._predictor.images_at_once)
        ]
        while len(batches) % world.size:
            batches.append([])
        own = batches[world.rank :: world.size]
        # `pairwise` submits the next batch before it yields one, so the last needs a successor.
        own.append([])
        submitted = ({index: self._pool.submit(read, index) for index in batch} for batch in own)
        for current, _ in pairwise(submitted):
            yield {index: future.result() for index, future in current.items()}

    def _predict_batch(self, batch: dict[int, _Image | str]) -> dict[int, _Result | str]:
        """Predicts on the images that could be read, and passes on the faults of the others."""
        results: dict[int, _Result | str] = {}
        images = {}
        for index, image in batch.items():
            if isinstance(image, str):
                results[index] = image
            else:
                images[index] = image
        with self._world.doing("predicting"):
            predictions = self._predictor.predict([image.prepared for image in images.values()])
            for index, found in zip(images, predictions, strict=True):
                pixels = images[index].pixels
                jpeg = as_marked_jpeg(self._draw(pixels, found)) if self._job.pictures else None
                colours = worth_labelling.colours_of(pixels) if self._job.keep else None
                results[index] = _Result(size_of(pixels), found, jpeg, colours)
        return results

    def _predict_video(self, path: Path, drawn_name: str) -> int:
        """Lists a video's detections and draws them. Returns the number of its frames."""
        world = self._world
        video = Video(path, self._state.config.data.pixel_range)
        count = 0
        with ExitStack() as stack:
            progress = stack.enter_context(self._progress_bar(unit=" frames"))
            writer = None
            if world.is_chief and self._job.pictures:
                writer = stack.enter_context(writing_video(self._scratch / drawn_name, video))
            for frame, found in self._predict_frames(video):
                if world.is_chief:
                    time = round(frame.time, 4)
                    source = {"file_name": str(path), "frame": frame.number, "time": time}
                    self._listing.add(source, found)
                if writer:
                    writer.add(self._draw(frame.pixels, found), frame.time)
                count += 1
                progress.total = video.length or None
                progress.update()
        if world.is_chief and video.fault:
            self._skipped.add_video(str(path), video.fault, count)
        if writer and count:
            self._publish(drawn_name, VIDEOS)
        return count

    def _predict_frames(self, video: Video) -> Iterator[tuple[Frame, Prediction]]:
        """Yields every frame with its prediction, on every rank.

        The ranks share the predicting. Each decodes all frames, since a frame follows from those
        before it.
        """
        world = self._world
        per_rank = self._predictor.images_at_once
        remaining = iter(video)
        while True:
            with world.doing("predicting"):
                frames = list(islice(remaining, per_rank * world.size))
                own = frames[world.rank * per_rank : (world.rank + 1) * per_rank]
                prepared = self._pool.map(self._predictor.prepare, [each.pixels for each in own])
                found = self._predictor.predict(list(prepared))
            counts, of_ranks = zip(*world.gather((len(frames), found)), strict=True)
            if len(set(counts)) > 1:
                raise InputError(f"{video.path} is not the same on every host. Copy it to each.")
            if not frames:
                return
            yield from zip(frames, chain.from_iterable(of_ranks), strict=True)

    def _draw(self, pixels: np.ndarray, found: Prediction) -> Image.Image:
        return draw_found(pixels, found, self._state, self._threshold)

    def _progress_bar(self, **options: Any) -> tqdm:
        """Returns the job's one bar, which only rank 0 shows."""
        return progress_bar(self._world.size == 1, disable=not self._world.is_chief, **options)

    def _publish(self, name: str, folder: str) -> None:
        """Moves a finished file from the scratch folder, so that a full disk leaves no half."""
        (self._job.output / folder).mkdir(exist_ok=True)
        shutil.move(self._scratch / name, self._job.output / folder / name)

    def _write_labels(self, images: dict[str, _Result], format: str) -> None:
        drafts = {}
        for path, result in self._worth_labelling(images).items():
            confident = result.found.where(result.found.scores >= self._threshold)
            drafts[path] = draft_labels.Draft(result.size, confident)
        folder = self._scratch / LABELS
        draft_labels.write_labels(drafts, self._state, format, self._threshold, folder)
        folder.rename(self._job.output / LABELS)

    def _worth_labelling(self, images: dict[str, _Result]) -> dict[str, _Result]:
        """Returns the images that the job keeps, the most worthwhile first, or else all."""
        if not self._job.keep:
            return images
        found = [result.found for result in images.values()]
        colours = np.array([result.colours for result in images.values()])
        chosen = worth_labelling.choose(found, colours, len(self._state.classes), self._job.keep)
        paths = list(images)
        return {paths[index]: images[paths[index]] for index in chosen}
