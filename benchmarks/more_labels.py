"""What more labels give: a fine-tuning on all images, and a choice of the images to label next.

    python -m benchmarks.more_labels half DATA FOLDER --seed 0 [key=value ...]
    python -m benchmarks.more_labels worth DATA FOLDER --seed 0 [key=value ...]

`half` trains on a random half of the training images, and fine-tunes that run on all of them.
`worth` trains on 40 random images, and fine-tunes that run twice with 40 more: once with random
ones, and once with those that `predict --keep` chooses.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from benchmarks.in_turn import TRAIN, output_of
from benchmarks.partial_labels import write
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.dataset import load_dataset
from hvd_detect.data.example import Split
from hvd_detect.runs.folder import read_records

BATCH_OF_LABELS = 40  # images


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


def most_worth_labelling(run: Path, images: Split, unlabelled: np.ndarray) -> np.ndarray:
    """The indices of those among the unlabelled images that `predict --keep` chooses."""
    paths = [Path(images.examples[index].name) for index in unlabelled]
    output = run.with_name("drafts")
    flags = ["--labels=yolo", f"--keep={BATCH_OF_LABELS}", "--no-pictures", f"--output={output}"]
    output_of([sys.executable, "-m", "hvd_detect.predict", run, *paths, *flags])
    kept = {each.name for each in (output / "labels" / "images").iterdir()}
    return unlabelled[[path.name in kept for path in paths]]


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
    labelled, unlabelled = np.split(shuffled, [BATCH_OF_LABELS])
    first = trials.train("first", labelled)
    trials.train("random", shuffled[: 2 * BATCH_OF_LABELS], first)
    added = most_worth_labelling(first, trials.images, unlabelled)
    trials.train("worth", np.concatenate([labelled, added]), first)


if __name__ == "__main__":
    main()
