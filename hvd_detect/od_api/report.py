"""What became of each thing that the user set."""

from collections.abc import Iterator
from typing import NamedTuple

HONOURED, APPROXIMATED, WITHOUT_EFFECT = "honoured", "approximated", "without effect"


class Line(NamedTuple):
    field: str
    value: str
    verdict: str
    reason: str = ""


class Report(NamedTuple):
    source: str
    lines: list[Line]
    warnings: list[str]
    notes: list[str]  # how the job was fitted to its ranks

    def overrule(self, field: str, why: str) -> None:
        self.lines[:] = [
            x._replace(verdict=WITHOUT_EFFECT, reason=why) if x.field == field else x
            for x in self.lines
        ]

    def whole(self) -> str:
        parts = [f"{self.source}: {self._counts()}", *self.notes]
        parts += [f"\nwarning: {warning}" for warning in self.warnings]
        for verdict in (APPROXIMATED, WITHOUT_EFFECT, HONOURED):
            rows = [
                f"  {line.field}: {line.value}" + (f"\n      {line.reason}" if line.reason else "")
                for line in self.lines
                if line.verdict == verdict
            ]
            parts += [f"\n{verdict.capitalize()}:", *rows] if rows else []
        return "\n".join(parts) + "\n"

    def brief(self) -> str:
        return "\n".join([f"{self.source}: {self._counts()}", *self._approximations()])

    def _counts(self) -> str:
        verdicts = [line.verdict for line in self.lines]
        kinds = HONOURED, APPROXIMATED, WITHOUT_EFFECT
        return ", ".join(f"{verdicts.count(kind)} {kind}" for kind in kinds)

    def _approximations(self) -> Iterator[str]:
        fields: dict[str, list[str]] = {}
        for line in self.lines:
            if line.verdict == APPROXIMATED:
                fields.setdefault(line.reason, []).append(line.field)
        for reason, names in fields.items():
            others = f" and {len(names) - 1} more" if len(names) > 1 else ""
            yield f"  {'.'.join(names[0].split('.')[-2:])}{others}: {reason}"
