"""The score and the steps of `auto_small` against the number of ranks, as a table and a picture.

    python -m benchmarks.ranks FOLDER --set NAME=PATH[,VAL] ... [--ranks 1,2,8,32] [key=value ...]

One process stands for all ranks: it takes the global batch that they would, and so learns the
same. FOLDER keeps each run, so the same command goes on where it stopped, and two commands with
different sets can work side by side.
"""

import argparse
import contextlib
import io
import statistics
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.in_turn import TRAIN, output_of
from hvd_detect.distributed.startup import imagined_world
from hvd_detect.runs.folder import read_records
from hvd_detect.train import read_arguments
from hvd_detect.training.planning.request import make_request

# More in one pass would be no faster on a CPU.
MICRO_BATCH = 16


class Result(NamedTuple):
    global_batch: int
    steps: int
    box_ap: float


Results = dict[str, dict[int, Result]]  # by the set's name, and by the number of ranks


def global_batch(words: list[str], ranks: int) -> int:
    """The global batch that so many ranks would take with that command."""
    world = imagined_world(ranks)
    from hvd_detect.training.planning.plan import make_plan  # imports TensorFlow

    arguments = read_arguments(words)
    del arguments["flags"]
    with contextlib.redirect_stdout(io.StringIO()):
        return make_plan(make_request(**arguments), world.placements).global_batch


def measure(run: Path, data: str, ranks: int, overrides: list[str]) -> Result:
    path, _, val = data.partition(",")
    words = ["--config=auto_small", f"--data={path}", f"--output={run}", *overrides]
    if val:
        words.append(f"--val={val}")
    if not any(record["kind"] == "val" for record in read_records(run)):
        batch = f"train.global_batch={global_batch(words, ranks)}"
        scored_once = "train.eval_every=999999"
        output_of([*TRAIN, *words, batch, f"train.micro_batch={MICRO_BATCH}", scored_once])
    *_, last_step, scores = read_records(run)
    return Result(last_step["global_batch"], scores["step"], scores["bbox/AP"])


def table(results: Results, sizes: list[int]) -> str:
    lines = [
        f"| Box AP (steps, global batch) | {' | '.join(results)} | mean AP |",
        "|---" * (len(results) + 2) + "|",
    ]
    for ranks in sizes:
        row = [by_ranks[ranks] for by_ranks in results.values()]
        cells = [f"{each.box_ap:.3f} ({each.steps}, {each.global_batch})" for each in row]
        mean = statistics.mean(each.box_ap for each in row)
        lines.append(f"| {ranks} ranks | {' | '.join(cells)} | {mean:.3f} |")
    return "\n".join(lines)


def draw(results: Results, sizes: list[int], path: Path) -> None:
    figure = Figure((8, 3.2), layout="constrained")
    scores, steps = figure.subplots(1, 2)
    for name, by_ranks in results.items():
        scores.plot(sizes, [by_ranks[ranks].box_ap for ranks in sizes], "o-", label=name)
        steps.plot(sizes, [by_ranks[ranks].steps for ranks in sizes], "o-")
    for axes, title, top in ((scores, "Box AP", 1), (steps, "Steps", None)):
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, list(map(str, sizes)))
        axes.set(title=title, xlabel="ranks", ylim=(0, top))
        axes.grid(alpha=0.3)
    scores.legend(loc="lower left")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("folder", type=Path)
    meaning = "a dataset, and after a comma its validation data"
    add("--set", dest="sets", action="append", required=True, metavar="NAME=PATH", help=meaning)
    add("--ranks", default="1,2,8,32", help="the numbers of ranks (default: 1,2,8,32)")
    add("overrides", nargs="*", metavar="key=value", help="for all runs")
    options = parser.parse_intermixed_args()
    sizes = sorted(map(int, options.ranks.split(",")))

    results: Results = {}
    for each in options.sets:
        name, _, data = each.partition("=")
        results[name] = {
            ranks: measure(options.folder / f"{name}-{ranks}", data, ranks, options.overrides)
            for ranks in sizes
        }
    print(table(results, sizes))
    draw(results, sizes, options.folder / "ranks.png")


if __name__ == "__main__":
    main()
