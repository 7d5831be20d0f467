"""A tracker's process: sends each new line of metrics.jsonl, and the latest pictures.

Its input is a line of JSON, and at the end the word "finished", or nothing if the run is cut short.
"""

import json
import signal
import sys
import threading
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

from hvd_detect.runs.folder import LOG, Record
from hvd_detect.system import console
from hvd_detect.system.output_files import write_durably
from hvd_detect.training.logging.trackers.clients import CLIENTS, Client

_POLL_SECONDS = 2.0
_RETRY_SECONDS = 30.0
# A job that is killed cannot end this process.
_ORPHAN_SECONDS = 120
_RECORDS_AT_ONCE = 100


class Follower:
    def __init__(self, name: str, folder: Path, first_step: int, settings: dict[str, Any]) -> None:
        self._name = name
        self._folder = folder
        self._settings = settings
        self._path = folder / f"{name}.json"
        self._offset = 0  # in metrics.jsonl, up to which it has been read
        # The tracker's id for the run, and the last step of each kind of record that it has.
        self._kept = json.loads(self._path.read_bytes()) if self._path.exists() else {"sent": {}}
        sent = self._kept["sent"].items()
        self._kept["sent"] = {kind: min(step, first_step - 1) for kind, step in sent}
        self._client: Client | None = None
        self._waiting: list[Record] = []
        self._pictured_step = 0

    def send(self, has_ended: bool) -> None:
        if self._client is None:
            name = self._folder.resolve().name
            id = self._kept.get("id")
            self._client = CLIENTS[self._name](id, name, self._folder)
            if self._client.id != id:
                self._kept = {"id": self._client.id, "sent": {}}
            self._keep()
        if self._settings:
            self._client.describe(self._settings)
            self._settings = {}
        is_quiet = not self._read()
        while records := self._waiting[:_RECORDS_AT_ONCE]:
            self._client.log(records)
            del self._waiting[: len(records)]
            self._kept["sent"] |= {each["kind"]: each["step"] for each in records}
            self._keep()
        # The pictures are written just after their scores.
        if self._pictured_step and (is_quiet or has_ended):
            self._client.show(sorted(self._folder.glob("pictures/val-?.jpg")), self._pictured_step)
            self._pictured_step = 0

    def end(self, finished: bool) -> None:
        assert self._client
        self._client.end(finished)

    def _read(self) -> bool:
        """Reads the new whole lines of metrics.jsonl. Returns whether scores are among them."""
        with (self._folder / LOG).open("rb") as file:
            file.seek(self._offset)
            whole, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole + newline)
        records = map(json.loads, filter(bytes.strip, whole.splitlines()))
        new = [x for x in records if x["step"] > self._kept["sent"].get(x["kind"], 0)]
        self._waiting += new
        scored = [each["step"] for each in new if each["kind"] == "val"]
        self._pictured_step = max([self._pictured_step, *scored])
        return bool(scored)

    def _keep(self) -> None:
        write_durably(self._path, json.dumps(self._kept).encode())


def main(name: str, folder: Path) -> int:
    follower = Follower(name, folder, **json.loads(sys.stdin.readline()))
    ending = Future[bool]()

    def await_end() -> None:
        ending.set_result(sys.stdin.read() == "finished")
        signal.alarm(_ORPHAN_SECONDS)

    threading.Thread(target=await_end, daemon=True).start()
    is_down = False
    while True:
        has_ended = ending.done()
        try:
            follower.send(has_ended)
            if has_ended:
                follower.end(ending.result())
                return 0
            is_down = False
        except Exception as error:  # each client has errors of its own
            if not is_down:
                cause = str(error).strip().partition("\n")[0][:300]
                console.warn(f"{name} fails, and the run goes on without it meanwhile: {cause}")
            if has_ended:
                return 1
            is_down = True
        wait([ending], _RETRY_SECONDS if is_down else _POLL_SECONDS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], Path(sys.argv[2])))
