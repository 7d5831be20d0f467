"""What more labels give: a fine-tuning on all images, and a choice of the images to label next.

    python -m benchmarks.more_labels half DATA FOLDER --seed 0 [key=value ...]
    python -m benchmarks.more_labels worth DATA FOLDER --seed 0 [key=value ...]

`half` trains on a random half of the training images, and fine-tunes that run on all of them.
`worth` trains on 40 random images, and fine-tunes that run twice with 40 more: once with random
ones, and once with those of which it is least sure and which are least alike.
"""

import argparse
from pathlib import Path

import numpy as np
from scipy.special import entr

from benchmarks.in_turn import TRAIN, output_of
from benchmarks.partial_labels import write
from hvd_detect import api
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import load_dataset
from hvd_detect.data.example import Split
from hvd_detect.runs.folder import read_records

BATCH_OF_LABELS = 40  # images
LEAST_SCORE = 0.1
THUMBNAIL_SIDE = 4
TINY = 1e-9  # for a run that finds nothing


class Trials:
    """Runs on parts of one dataset's training images, which are all scored alike."""

    def __init__(self, data: str, folder: Path, settings: list[str]) -> None:
        dataset = load_dataset(DataConfig(path=data), "boxes")
        self.images = dataset.train
        self._folder = folder
        self._settings = settings
        write(dataset.val, "val", folder / "val")

    def train(self, name: str, chosen: np.ndarray, first: Path | None = None) -> Path:
        """Trains on the images with those indices, and prints the score."""
        data = self._folder / f"{name}_images"
        run = self._folder / name
        write(self.images.where(np.isin(range(len(self.images.examples)), chosen)), "train", data)
        start = f"model.init_from={first}" if first else "--config=auto_small"
        paths = [f"--data={data}", f"--val={self._folder / 'val'}", f"--output={run}"]
        output_of([*TRAIN, *paths, start, *self._settings])
        scores = list(read_records(run))[-1]
        print(f"{name}: box AP {scores['bbox/AP']:.3f} in {scores['step']} steps", flush=True)
        return run


def doubt_and_looks(run: Path, images: Split) -> tuple[np.ndarray, np.ndarray]:
    """How unsure the run is of each image, and a vector of each image's classes and colours."""
    predictor = api.load(run)
    classes = len(predictor.classes)
    entropies, counts, thumbnails = [], [], []
    for result in predictor.stream((each.image for each in images.examples), LEAST_SCORE):
        entropy = entr(result.scores) + entr(1 - result.scores)
        entropies.append(np.bincount(result.labels, entropy, classes))
        counts.append(np.bincount(result.labels, result.scores, classes))
        rows = np.array_split(result.image, THUMBNAIL_SIDE)
        cells = [cell for row in rows for cell in np.array_split(row, THUMBNAIL_SIDE, axis=1)]
        thumbnails.append(np.ravel([cell.mean((0, 1)) for cell in cells]))
    # Each class weighs alike, as it does in the score.
    doubt = np.sqrt(entropies / (np.sum(entropies, 0) + TINY)).sum(1)
    parts = np.sqrt(counts), np.array(thumbnails)
    looks = np.hstack([part / (np.linalg.norm(part.std(0)) + TINY) for part in parts])
    return doubt + TINY, looks


def by_worth(doubt: np.ndarray, looks: np.ndarray, labelled: np.ndarray) -> np.ndarray:
    """Adds images one by one: the most doubtful, weighed by its distance from those chosen."""
    distances = np.linalg.norm(looks[:, None] - looks, axis=-1)
    chosen = list(labelled)
    for _ in range(BATCH_OF_LABELS):
        chosen.append(np.argmax(doubt * distances[:, chosen].min(1)))
    return np.array(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("question", choices=["half", "worth"])
    parser.add_argument("data")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0, help="for the images and for the runs")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="for all runs")
    options = parser.parse_intermixed_args()

    settings = ["train.global_batch=8", "train.eval_every=999999", f"train.seed={options.seed}"]
    trials = Trials(options.data, options.folder, [*settings, *options.overrides])
    shuffled = np.random.default_rng(options.seed).permutation(len(trials.images.examples))
    if options.question == "half":
        half = trials.train("half", shuffled[: len(shuffled) // 2])
        trials.train("fine_tuned", shuffled, half)
        trials.train("full", shuffled)
        return
    labelled = shuffled[:BATCH_OF_LABELS]
    first = trials.train("first", labelled)
    trials.train("random", shuffled[: 2 * BATCH_OF_LABELS], first)
    trials.train("worth", by_worth(*doubt_and_looks(first, trials.images), labelled), first)


if __name__ == "__main__":
    main()
