"""What `evaluate` gives on request."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hvd_detect.config.schema import Config
from hvd_detect.data.example import Split
from hvd_detect.errors import InputError
from hvd_detect.evaluation.metrics.voc import voc_scores
from hvd_detect.evaluation.predictions import Prediction
from hvd_detect.evaluation.thresholds import USUAL_THRESHOLD


class Scored(NamedTuple):
    split: Split
    predictions: Sequence[Prediction]
    scores: dict[str, Any]
    config: Config | None = None  # a results file has none


class Extras(NamedTuple):
    voc: bool = False
    plots: Path | None = None
    threshold: float | None = None  # for pictures, in place of the best
    add_to_report: Callable[[Scored, float], None] | None = None

    def produce(self, scored: Scored) -> dict[str, Any]:
        """Writes the plots, and returns the scores with any further ones."""
        split, predictions, scores, _ = scored
        if self.voc and split.whole_images:
            raise InputError("--voc scores boxes, and a classifier has none. Leave it out.")
        best = scores.get("threshold", USUAL_THRESHOLD)
        threshold = best if self.threshold is None else self.threshold
        if self.plots:
            from hvd_detect.evaluation.report.plots import write_plots  # matplotlib takes a second

            write_plots(split, predictions, threshold, self.plots)
        if self.add_to_report:
            self.add_to_report(scored, threshold)
        return (voc_scores(split, predictions) if self.voc else {}) | scores


NO_EXTRAS = Extras()
