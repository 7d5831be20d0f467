"""The report of a translation, which says what became of each field or flag that the user set."""

from collections import Counter
from typing import NamedTuple

HONOURED = "honoured"
APPROXIMATED = "approximated"
WITHOUT_EFFECT = "without effect"


class Verdict(NamedTuple):
    kind: str  # HONOURED, APPROXIMATED or WITHOUT_EFFECT
    reason: str = ""


class Line(NamedTuple):
    """One field or flag in the report."""

    field: str
    value: str
    verdict: str  # HONOURED, APPROXIMATED or WITHOUT_EFFECT
    reason: str = ""


class Report(NamedTuple):
    source: str  # what was translated, such as the pipeline config's path
    lines: list[Line]
    warnings: list[str]
    notes: list[str]  # how the job was fitted to its ranks

    def overrule(self, field: str, why: str) -> None:
        """Changes the verdict on a field to "without effect"."""
        for index, line in enumerate(self.lines):
            if line.field == field:
                self.lines[index] = line._replace(verdict=WITHOUT_EFFECT, reason=why)

    def whole(self) -> str:
        """Returns the text for a file: the notes, the warnings and every field."""
        text = [self._heading(), *self.notes]
        text += [f"\nwarning: {warning}" for warning in self.warnings]
        for verdict in (APPROXIMATED, WITHOUT_EFFECT, HONOURED):
            lines = [line for line in self.lines if line.verdict == verdict]
            if lines:
                text.append(f"\n{verdict.capitalize()}:")
            for line in lines:
                text.append(f"  {line.field}: {line.value}")
                if line.reason:
                    text.append(f"      {line.reason}")
        return "\n".join(text) + "\n"

    def brief(self) -> str:
        """Returns the text for the console: one line for each way of approximating."""
        fields_by_reason: dict[str, list[str]] = {}
        for line in self.lines:
            if line.verdict == APPROXIMATED:
                fields_by_reason.setdefault(line.reason, []).append(line.field)
        text = [self._heading()]
        for reason, (first, *others) in fields_by_reason.items():
            short_name = ".".join(first.split(".")[-2:])
            more = f" and {len(others)} more" if others else ""
            text.append(f"  {short_name}{more}: {reason}")
        return "\n".join(text)

    def _heading(self) -> str:
        counts = Counter(line.verdict for line in self.lines)
        totals = [f"{counts[kind]} {kind}" for kind in (HONOURED, APPROXIMATED, WITHOUT_EFFECT)]
        return f"{self.source}: {', '.join(totals)}"
