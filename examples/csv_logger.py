"""A logger that keeps RUN/losses.csv: train.loggers=[examples.csv_logger:CsvLogger]"""

import csv
from typing import Any

from hvd_detect.extend import Logger, RunInfo

COLUMNS = ["step", "loss", "learning_rate"]


class CsvLogger(Logger):
    def start(self, run: RunInfo) -> None:
        self.path = run.folder / "losses.csv"
        earlier: list[list[str]] = []
        if self.path.exists():
            _header, *lines = self.path.read_text().split("\n")
            earlier = [row for row in csv.reader(lines) if row]
        # A resumed run redoes the steps after its checkpoint, so their rows go.
        kept = [row for row in earlier if int(row[COLUMNS.index("step")]) < run.first_step]
        with self.path.open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *kept])

    def step(self, record: dict[str, Any]) -> None:
        with self.path.open("a", newline="") as file:
            csv.writer(file).writerow([record[column] for column in COLUMNS])
