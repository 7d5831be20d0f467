"""Keeps two jobs out of one run folder.

The lock is the kernel's, so it ends with its process, however that dies. Network storage may keep
a crashed host's lock for longer: a later attempt of the same job takes that over.
"""

import errno
import fcntl
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from hvd_detect.errors import InputError
from hvd_detect.system import console

LOCK_NAME = ".lock"

# This code is meant to stay inside the kernel, but Cray's DVS returns it.
_ENOTSUPP = 524
_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, _ENOTSUPP)


class RunLock:
    """An exclusive lock on a run's folder. Its file says which process and job hold it."""

    def __init__(self, run: Path, elastic_job: str | None = None) -> None:
        self._path = run / LOCK_NAME
        self._file: BinaryIO | None = None
        self._signature: dict[str, Any] = {"host": socket.gethostname(), "process": os.getpid()}
        if elastic_job:
            self._signature |= {"job": elastic_job, "attempt": time.time()}
        elif number := os.environ.get("SLURM_JOB_ID"):
            attempt = int(os.environ.get("SLURM_RESTART_COUNT", 0))
            self._signature |= {"job": f"SLURM job {number}", "attempt": attempt}

    def take(self) -> None:
        """Takes the lock, unless this object holds it already. Makes the folder if need be."""
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            while self._file is None:
                self._file = self._try_to_lock()
        except OSError as error:
            raise InputError(
                f"cannot write to {self._path.parent}: {error.strerror}. Make room or allow "
                "writing, or use another --output."
            ) from error

    def close(self) -> None:
        if self._file:
            with suppress(OSError), self._file:
                if self._is_current(self._file):
                    self._path.unlink()
            self._file = None

    def _try_to_lock(self) -> BinaryIO | None:
        """Returns the locked and signed file, or None if the caller should try again."""
        file = self._path.open("a+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            self._displace_or_refuse()
            return None
        except OSError as error:
            if error.errno not in _LOCKS_UNSUPPORTED:
                raise
            console.warn(
                f"the storage under {self._path.parent} has no file locks, so nothing stops a "
                "second job from writing there. On Lustre, mount it with -o flock."
            )
        # Its holder may have removed the file between our opening and our locking it.
        if not self._is_current(file):
            file.close()
            return None
        file.truncate(0)
        file.write(json.dumps(self._signature).encode())
        # Without this, NFS would show other hosts an empty file.
        os.fsync(file.fileno())
        return file

    def _displace_or_refuse(self) -> None:
        """Removes the lock of an earlier attempt of this job, and raises for any other holder."""
        holder = {}
        who = "another job"
        # The holder may not have signed yet.
        with suppress(OSError, ValueError, KeyError):
            holder = json.loads(self._path.read_bytes())
            who = f"process {holder['process']} on {holder['host']}"
        if "job" in holder:
            who += f" ({holder['job']})"
            is_same_job = holder["job"] == self._signature.get("job")
            if is_same_job and holder["attempt"] < self._signature["attempt"]:
                console.say(f"taking {self._path.parent} over from an earlier attempt, {who}")
                self._path.unlink(missing_ok=True)
                return
        raise InputError(
            f"{self._path.parent} is in use by {who}, and is left untouched. Wait for that job, "
            "end it, or use another --output."
        )

    def _is_current(self, file: BinaryIO) -> bool:
        """Whether the open file is still the one at the lock's path."""
        return self._path.exists() and os.path.samestat(os.fstat(file.fileno()), self._path.stat())
