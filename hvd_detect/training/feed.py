"""Slices the run's one stream for one rank."""

from collections.abc import Iterator

import numpy as np

from hvd_detect.data.example import Example
from hvd_detect.data.loading.batching import Loaded, load_batches
from hvd_detect.data.loading.canvas import Canvases, Size
from hvd_detect.data.loading.crowded import thinned
from hvd_detect.data.loading.fetching import LoadRequest
from hvd_detect.data.loading.stream import Stream, repeat_factors
from hvd_detect.data.transforms.chain import Transforms
from hvd_detect.models.registry import spec_of
from hvd_detect.system import console
from hvd_detect.training.planning.plan import Plan

# Slots for boxes grow fourfold from here, so that one crowded image does not slow every step.
_USUAL_SLOTS = 128
# Each slot is compared with every anchor, and holds a mask.
_MOST_OBJECTS = 2048


class Feed:
    def __init__(self, plan: Plan, rank: int) -> None:
        self._plan, self._examples = plan, plan.dataset.train.examples
        self._first, self._local_batch = sum(plan.local_batches[:rank]), plan.local_batches[rank]
        self._canvases = Canvases(self._examples.sizes, plan.config.data)
        data, classes = plan.config.data, len(plan.dataset.train.classes)
        repeats = repeat_factors(self._examples, data.repeat_below) if data.repeat_below else None
        self._stream = Stream(self._canvases.bucket_of, plan.config.train.seed, repeats)
        self._has_keypoints = spec_of(plan.config.model).targets == "keypoints"
        self._objects = self._examples.object_counts.clip(max=_MOST_OBJECTS)
        self._transforms = Transforms(data, classes, plan.last_position)
        most = int(self._objects.max()) * self._transforms.examples + self._transforms.added_objects
        self._most_slots = -(-most // 8) * 8

    def batches(self, rows: int, threads: int) -> Iterator[Loaded]:
        """This rank's batch of each remaining step, filled up to `rows` images."""
        plan = self._plan
        return load_batches(
            lambda step: self.requests(plan.start.position + step * plan.global_batch, rows),
            plan.last_step - plan.start.step,
            plan.config.data,
            spec_of(plan.config.model).targets == "masks",
            threads,
            self._transforms,
            on_host=True,
            mirrored=plan.config.model.keypoints.mirrored if self._has_keypoints else None,
        )

    def step_examples(self, position: int) -> list[Example]:
        """The images of all ranks, in the step that starts at `position`."""
        return [self._examples[i] for i in self._stream.examples(position, self._plan.global_batch)]

    def requests(self, position: int, rows: int) -> list[LoadRequest]:
        """This rank's images of that step, each followed by those that its transforms add."""
        count, stream = self._plan.global_batch, self._stream
        draws = [(stream.examples(position, count), stream.seeds(position, count))]
        draws += [stream.partners(position, count, n) for n in range(1, self._transforms.examples)]
        # Shapes come from the whole step, never from this rank's slice.
        canvas, slots = self._canvases.for_step(draws[0][0]), _USUAL_SLOTS
        places = enumerate(draws[0][1].tolist(), position)
        needed = np.transpose([self._transforms.needed(seed, place) for place, seed in places])
        objects = (self._objects[np.array([indices for indices, _ in draws])] * needed).sum(axis=0)
        while slots < objects.max() + self._transforms.added_objects:
            slots *= 4
        slots = min(slots, self._most_slots)
        offsets = [max(self._first + min(row, self._local_batch - 1), 0) for row in range(rows)]
        return [
            LoadRequest(
                thinned(self._examples[indices[offset]], _MOST_OBJECTS, seeds[offset]),
                _within(self._canvases.fitted[indices[offset]], canvas if used[offset] else (1, 1)),
                canvas,
                slots,
                seeds[offset],
                position + offset,
                used[offset],
            )
            for offset in offsets
            for (indices, seeds), used in zip(draws, needed, strict=True)
        ]


def warn_of_crowded_images(plan: Plan) -> None:
    examples = plan.dataset.train.examples
    if len(crowded := np.flatnonzero(examples.object_counts > _MOST_OBJECTS)):
        console.warn(
            f"{console.counted(len(crowded), 'image')} with more than {_MOST_OBJECTS} objects "
            f"(first: {examples[crowded[0]].name}): a step learns from a strip with that many, and "
            "ignores the rest. Cut such images into tiles."
        )


def _within(frame: np.ndarray, canvas: Size) -> list[int]:
    """Shrinks the frame of a further example, which has no say in the canvas."""
    scale = min(1, *np.divide(canvas, frame))
    return np.maximum((frame * scale).round(), 1).astype(int).tolist()
