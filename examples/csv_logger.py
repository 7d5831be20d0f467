"""A logger that keeps RUN/losses.csv: train.loggers=[examples.csv_logger:CsvLogger]"""

import csv
from typing import Any

from hvd_detect.extend import Logger, RunInfo

COLUMNS = ["step", "loss", "learning_rate"]


class CsvLogger(Logger):
    def start(self, run: RunInfo) -> None:
        self.path = run.folder / "losses.csv"
        rows = list(csv.reader(self.path.read_text().splitlines())) if self.path.exists() else []
        # A resumed run redoes the steps after its checkpoint, so their rows go.
        kept = [row for row in rows[1:] if int(row[0]) < run.first_step]
        with self.path.open("w", newline="") as file:
            csv.writer(file).writerows([COLUMNS, *kept])

    def step(self, record: dict[str, Any]) -> None:
        with self.path.open("a", newline="") as file:
            csv.writer(file).writerow([record[column] for column in COLUMNS])
