"""The table of scores and times on small datasets, with its torchvision baselines.

    python -m benchmarks.small_sets FOLDER --torch VENV/bin/python --set NAME=PATH[,VAL] ...

Each run takes 2 ranks, and is timed from its command to its end. FOLDER keeps each result, so the
same command goes on where it stopped. Delete a result to measure it again.
"""

import argparse
import contextlib
import io
import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.against_pytorch import TORCH_VARIABLES, baseline_command
from benchmarks.in_turn import HOROVODRUN, TRAIN, last_json, output_of
from hvd_detect.config.schema import DataConfig
from hvd_detect.data.conversion import convert
from hvd_detect.runs.folder import read_records

TWINS = ("faster_rcnn", "retinanet")
# The lengths at which auto_small tries to reach the baseline, as fractions of its own.
SHORTER = (0.15, 0.25, 0.4, 0.6)
SCORED_ONCE = "train.eval_every=99999"


class Table:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._folder = options, options.folder

    def baseline(self, name: str, model: str) -> dict:
        command = baseline_command(self._options.torch, self._data(name), model)
        return self._once(
            f"{name}-torchvision_{model}", lambda: last_json(output_of(command, **TORCH_VARIABLES))
        )

    def ours(self, name: str, config: str, *overrides: str) -> dict:
        title = "-".join([name, config, *overrides])
        flags = f"--config={config}", f"--data={self._data(name)}", *overrides
        return self._once(title, lambda: self._train(title, *flags))

    def quickest_to(self, name: str, score: float) -> dict | None:
        """The shortest run of auto_small whose last weights have that AP."""
        whole = self.ours(name, "auto_small")
        for fraction in SHORTER:
            length = f"train.epochs={round(fraction * whole['epochs'])}"
            found = self.ours(name, "auto_small", length, SCORED_ONCE)
            if found["bbox/AP"] >= score:
                return found
        return whole if whole["bbox/AP"] >= score else None

    def fine_tuned(self, name: str, added: str) -> dict:
        """The run on `name`, after five steps with `added` too, scored on `name` alone."""
        self.ours(name, "auto_small")
        flags = ["--config=auto_small", *(f"--data={self._data(x)}" for x in (name, added))]
        flags += [f"--val={self._data(name)}", "train.steps=5"]
        flags += [f"model.init_from={self._folder / 'runs' / f'{name}-auto_small'}"]
        title = f"{name}-with-{added}"
        return self._once(title, lambda: self._train(title, *flags))

    def _train(self, title: str, *flags: str) -> dict:
        run = self._folder / "runs" / title
        # A run that was cut off would resume, and so be timed too short.
        shutil.rmtree(run, ignore_errors=True)
        output_of([*HOROVODRUN, *TRAIN, f"--output={run}", *flags, *self._options.overrides])
        records = read_records(run)
        # The first two lines hold the compilation and the warming up.
        speeds = [each["images_per_second"] for each in records if each["kind"] == "train"][2:]
        scores = records[-1] | {"images_per_second": statistics.harmonic_mean(speeds or [0])}
        state = json.loads(max(run.glob("checkpoints/step-*/state.json")).read_text())
        return scores | {"epochs": state["config"]["train"]["epochs"]}

    def _once(self, title: str, measure: Callable[[], dict]) -> dict:
        path = self._folder / f"{title}.json"
        if not path.exists():
            started, result = time.monotonic(), measure()
            result["seconds"] = time.monotonic() - started
            path.with_suffix(".partial").write_text(json.dumps(result))
            path.with_suffix(".partial").rename(path)
            print(f"{title}: {cell(result)}", file=sys.stderr, flush=True)
        return json.loads(path.read_text())

    def _data(self, name: str) -> Path:
        """The baseline reads only COCO, so all runs read this copy."""
        if not (folder := self._folder / "data" / name).exists():
            path, _, val = (self._options.sets | self._options.masks)[name].partition(",")
            with contextlib.redirect_stdout(io.StringIO()):
                convert(DataConfig(path=path, val=val or None), "coco", folder)
        return folder


def cell(result: dict) -> str:
    masks = f", mask AP {result['segm/AP']:.3f}" if "segm/AP" in result else ""
    scores = f"{result.get('bbox/AP', 0):.3f} ({result.get('bbox/AP50', 0):.2f})"
    return f"{scores}{masks}, {result['seconds']:.0f} s"


def report(table: Table, options: argparse.Namespace) -> None:
    names, rows = list(options.sets), {}
    for name in names:
        # Those whose times are compared run one after the other.
        column = {"torchvision's Faster R-CNN": table.baseline(name, "faster_rcnn")}
        column["`auto_small`"] = table.ours(name, "auto_small")
        column["torchvision's RetinaNet"] = table.baseline(name, "retinanet")
        for model in (*TWINS, *(["ssd"] if name in options.ssd else [])):
            column[f"`{model}_r18_small`"] = table.ours(name, f"{model}_r18_small", SCORED_ONCE)
        for title, result in column.items():
            rows.setdefault(title, {})[name] = result
    lines = [
        f"| Box AP (AP50), time | {' | '.join(names)} | mean AP |",
        "|---" * (len(names) + 2) + "|",
    ]
    for title, row in rows.items():
        cells = [cell(row[name]) if name in row else "" for name in names]
        mean = statistics.mean(each.get("bbox/AP", 0) for each in row.values())
        lines.append(f"| {title} | {' | '.join(cells)} | {f'{mean:.3f}' if all(cells) else ''} |")
    ratios = {}
    for name in names:
        baseline = table.baseline(name, "faster_rcnn")
        found = table.quickest_to(name, baseline["bbox/AP"])
        ratios[name] = found["seconds"] / baseline["seconds"] if found else float("inf")
    each = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    median = statistics.median(ratios.values())
    lines.append(f"\nTime to the baseline's AP, over its time: {each}; median {median:.2f}")
    for name in options.masks:
        for config, *overrides in (["auto_small"], ["mask_rcnn_r18_small", SCORED_ONCE]):
            lines.append(f"{config} on {name}: {cell(table.ours(name, config, *overrides))}")
    if options.fine_tune:
        name, added = options.fine_tune
        before, after = table.ours(name, "auto_small"), table.fine_tuned(name, added)
        kept = after["bbox/AP"] / before["bbox/AP"]
        lines.append(f"After 5 steps with {added} added, {name} keeps {kept:.1%} of its AP")
    print("\n".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, named = parser.add_argument, {"action": "append", "default": [], "metavar": "NAME=PATH"}
    add("folder", type=Path)
    add("--torch", required=True, help="the Python of the baseline's venv")
    add("--set", dest="sets", help="a dataset, and after a comma its validation data", **named)
    add("--masks", help="a dataset with masks, for our two mask models", **named)
    add("--ssd", metavar="NAME", action="append", default=[], help="also train SSD on that set")
    add("--fine-tune", nargs=2, metavar=("NAME", "ADDED"), help="add a set to a finished run")
    add("overrides", nargs="*", metavar="key=value", help="for all of our runs")
    options = parser.parse_intermixed_args()
    options.sets, options.masks = (
        dict(each.split("=", 1) for each in given) for given in (options.sets, options.masks)
    )
    options.folder.mkdir(parents=True, exist_ok=True)
    report(Table(options), options)


if __name__ == "__main__":
    main()
