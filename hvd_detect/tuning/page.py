"""A search's report.html: one file, with its pictures inside."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from hvd_detect.evaluation.report import plots
from hvd_detect.runs.folder import read_records
from hvd_detect.system.pages import fill_template, png_in_base64
from hvd_detect.tuning import folder, reporting
from hvd_detect.tuning.planning import SearchPlan
from hvd_detect.tuning.reporting import Entry

_MOST_CURVES = 8
_MOST_CANDIDATES_DRAWN = 40


def render_page(summary: Entry, plan: SearchPlan) -> str:
    histories = {
        trial["name"]: read_records(folder.run_of(plan.output, trial["name"]))
        for trial in _trials_with_curves(summary)
    }
    with plots.plain_text():
        scores = png_in_base64(_scores_figure(summary))
        curves = png_in_base64(plots.training_figure(histories))
    return fill_template(
        "tuning/report.html",
        name=plan.output.resolve().name,
        verdict=summary["verdict"],
        candidates=reporting.candidate_rows(summary),
        confirmation=reporting.confirmation_rows(summary) if summary["confirmation"] else None,
        trials=reporting.trial_rows(summary, reporting.all_trials(summary)),
        scores=scores,
        curves=curves,
    )


def _trials_with_curves(summary: Entry) -> list[Entry]:
    """Returns the recipe's first trial, and then the best of the others."""
    first, *others = summary["trials"]
    others.sort(key=lambda trial: trial["score"] or 0, reverse=True)
    # The curves of a trial that has diverged would flatten all others.
    scored = [trial for trial in (first, *others) if trial["score"] is not None]
    return scored[:_MOST_CURVES]


def _scores_figure(summary: Entry) -> Figure:
    """Draws each trial's score as a dot, in a row for its candidate."""
    candidates = reporting.ranked_candidates(summary)[:_MOST_CANDIDATES_DRAWN]
    row_of = {candidate["candidate"]: row for row, candidate in enumerate(candidates)}
    figure = Figure((8, 1.4 + 0.3 * len(candidates)), layout="constrained")
    axes = figure.subplots()

    def draw(trials: Sequence[Entry], status: str, label: str, style: str, shift: float) -> None:
        shown = [each for each in trials if each["status"] == status]
        shown = [each for each in shown if each["candidate"] in row_of]
        if shown:
            rows = [row_of[each["candidate"]] + shift for each in shown]
            axes.plot([each["score"] for each in shown], rows, style, label=label, alpha=0.8)

    draw(summary["trials"], "finished", "a trial", "C0o", shift=0)
    draw(summary["trials"], "stopped_early", "when it was stopped", "C7x", shift=0)
    if confirmation := summary["confirmation"]:
        draw(confirmation["trials"], "finished", "with a new seed", "C1d", shift=0.25)
    axes.set_yticks(range(len(candidates)), map(reporting.candidate_name, candidates))
    axes.set(xlabel=reporting.METRIC_TITLES[summary["metric"]], ylim=(len(candidates) - 0.4, -0.6))
    axes.grid(alpha=0.3)
    if axes.lines:
        figure.legend(loc="outside upper center", ncols=3)
    return figure
