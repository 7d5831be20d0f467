"""The score and the steps of a recipe against the number of ranks, as a table and a picture.

    python -m benchmarks.ranks FOLDER --set NAME=PATH[,VAL] ... [--ranks 1,2,8,32]
        [--config auto_small] [key=value ...]

One process stands for all ranks: it takes the global batch that they would, and so learns the
same. FOLDER keeps each run, so the same command goes on where it stopped, and two commands with
different sets can work side by side. The table and FOLDER/ranks.png show every finished run there.
Each recipe, with its settings, needs a FOLDER of its own.
"""

import argparse
import contextlib
import io
import shlex
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from tabulate import tabulate

from benchmarks.in_turn import TRAIN, output_of
from hvd_detect.distributed.startup import imagined_world
from hvd_detect.runs.folder import read_records
from hvd_detect.train import read_arguments
from hvd_detect.training.planning.request import make_request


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


def runs_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("*-*/"))


def claim(folder: Path, recipe: list[str]) -> None:
    """Keeps a folder for one recipe, since a run in it is known only by its set and its ranks."""
    record = folder / "recipe.txt"
    given = shlex.join(recipe)
    earlier = record.read_text(encoding="utf-8") if record.exists() else "an unknown recipe"
    is_in_use = record.exists() or bool(runs_in(folder))
    if is_in_use and earlier != given:
        raise SystemExit(f"{folder} holds the runs of {earlier}. Give {given} another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    record.write_text(given, encoding="utf-8")


def is_finished(run: Path) -> bool:
    return any(record["kind"] == "val" for record in read_records(run))


def train(run: Path, config: str, data: str, ranks: int, overrides: list[str]) -> None:
    path, _, val = data.partition(",")
    words = [f"--config={config}", f"--data={path}", f"--output={run}", *overrides]
    if val:
        words.append(f"--val={val}")
    batch = global_batch(words, ranks)
    words.append(f"train.global_batch={batch}")
    one_pass_for_each_rank = f"train.micro_batch={batch // ranks}"
    scored_once = "train.eval_every=999999"
    output_of([*TRAIN, *words, one_pass_for_each_rank, scored_once])


def results_in(folder: Path) -> Results:
    results: Results = defaultdict(dict)
    for run in filter(is_finished, runs_in(folder)):
        name, _, ranks = run.name.rpartition("-")
        *_, last_step, scores = read_records(run)
        result = Result(last_step["global_batch"], scores["step"], scores["bbox/AP"])
        results[name][int(ranks)] = result
    return results


def world_sizes(results: Results) -> list[int]:
    return sorted({ranks for by_ranks in results.values() for ranks in by_ranks})


def table(results: Results) -> str:
    def cell(result: Result | None) -> str:
        return f"{result.box_ap:.3f} ({result.steps}, {result.global_batch})" if result else ""

    rows = [
        [f"{ranks} ranks", *(cell(by_ranks.get(ranks)) for by_ranks in results.values())]
        for ranks in world_sizes(results)
    ]
    return tabulate(rows, ["Box AP (steps, global batch)", *results], "github")


def draw(results: Results, path: Path) -> None:
    figure = Figure((8, 3), layout="constrained")
    scores, steps = figure.subplots(1, 2)
    for name, by_ranks in results.items():
        sizes = sorted(by_ranks)
        scores.plot(sizes, [by_ranks[ranks].box_ap for ranks in sizes], "o-", label=name)
        steps.plot(sizes, [by_ranks[ranks].steps for ranks in sizes], "o-")
    ticks = world_sizes(results)
    for axes, title, top in ((scores, "Box AP", 1), (steps, "Steps", None)):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, list(map(str, ticks)))
        axes.set(title=title, xlabel="ranks", ylim=(0, top))
        axes.grid(alpha=0.3)
    scores.legend(loc="lower left", ncols=2)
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
    add("--config", default="auto_small", help="the recipe (default: auto_small)")
    add("overrides", nargs="*", metavar="key=value", help="for all runs")
    options = parser.parse_intermixed_args()

    claim(options.folder, [options.config, *sorted(options.overrides)])
    for each in options.sets:
        name, _, data = each.partition("=")
        for ranks in map(int, options.ranks.split(",")):
            run = options.folder / f"{name}-{ranks}"
            if not is_finished(run):
                train(run, options.config, data, ranks, options.overrides)
    results = results_in(options.folder)
    print(table(results))
    draw(results, options.folder / "ranks.png")


if __name__ == "__main__":
    main()
