"""TFRecord files: their framing, and reading one record by its offset. URLs go through `gfile`."""

import glob
import gzip
import hashlib
import os
import shutil
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import google_crc32c
from filelock import FileLock
from google.protobuf.message import DecodeError

from hvd_detect.data.files.text_files import (
    LFS_POINTER,
    as_text,
    as_unicode,
    check_length,
    refuse_lfs_pointer,
    unreadable,
)
from hvd_detect.data.problems import DataError
from hvd_detect.system.cache import cache_folder
from hvd_detect.system.limits import MOST_LABEL_MAP_BYTES, MOST_RECORD_BYTES
from hvd_detect.system.output_files import drafting
from hvd_detect.system.quiet_tensorflow import tensorflow

# A record is its data's length, that length's checksum, the data, and the data's checksum.
_HEADER = struct.Struct("<8s4s")
_LENGTH_BYTES = 8
_FOOTER_BYTES = 4
_GZIP_START = b"\x1f\x8b"
NO_FILE = (-1, -1, -1)  # the stamp of a file that does not exist
_COPY_AGAIN = "Copy the file again, or make it again and close the writer at the end."


class Record(NamedTuple):
    """Where one record lies."""

    file: str
    number: int  # from 1
    offset: int  # in the file, once unpacked
    packed: bool  # whether the file is compressed by gzip
    image_name: str = ""
    image_checksum: int = 0

    @property
    def place(self) -> str:
        if self.image_name:
            return f"record {self.number} ({self.image_name})"
        return f"record {self.number}"


def scan_records(file: str) -> Iterator[tuple[Record, bytes | None]]:
    """Yields each record with its data, or None if that is damaged. Broken framing raises."""
    with opened(file) as stream:
        start = stream.read(len(LFS_POINTER))
    refuse_lfs_pointer(start, file)
    # A record's length may happen to begin as gzip does, but then its checksum fits.
    is_framed = _checksum(start[:_LENGTH_BYTES]) == start[_LENGTH_BYTES : _HEADER.size]
    packed = start.startswith(_GZIP_START) and not is_framed
    # The file may have changed since this process last read it.
    local_file.cache_clear()
    with opened(local_file(file, packed)) as stream:
        yield from _scan(stream, Record(file, number=1, offset=0, packed=packed))


def holds_one_record(file: str) -> bool:
    with opened(file) as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
    size, _, _ = file_stamp(file)
    return size == _HEADER.size + length + _FOOTER_BYTES


def read_record(record: Record) -> Any:
    """Returns a record's features, by key."""
    file = local_file(record.file, record.packed)
    try:
        # For one record, gfile would fill a buffer many times its size.
        with open(file, "rb") as stream:  # noqa: PTH123
            stream.seek(record.offset)
            _, data = next(_scan(stream, record), (None, None))
    except OSError as error:
        raise unreadable(file, error) from error
    return features_of(record, data)


def features_of(record: Record, data: bytes | None) -> Any:
    if data is None:
        raise DataError(record.file, record.place, f"its checksum is wrong. {_COPY_AGAIN}")
    try:
        features = tensorflow().train.Example.FromString(data).features.feature
    except DecodeError as error:
        raise DataError(record.file, record.place, "is not a tf.train.Example.") from error
    if "image" in features and not features["image/encoded"].bytes_list.value:
        # TensorFlow Datasets keeps the encoded image under "image".
        features["image/encoded"].CopyFrom(features["image"])
    if not features["image/encoded"].bytes_list.value:
        keys = ", ".join(sorted(set(features) - {"image/encoded"})[:8])
        raise DataError(
            record.file,
            record.place,
            f"has no image/encoded. Use the Object Detection API's keys; it has: {keys}.",
        )
    return features


def framed(data: bytes) -> bytes:
    """Returns the data as a record, between its header and its footer."""
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


@cache
def local_file(file: str, packed: bool) -> str:
    """Returns a file that can be read at random: this one, or a copy in the host's cache.

    Gzip must be unpacked. From a bucket, each opening would fetch 64 MB.
    """
    if not packed and "://" not in file:
        return file
    if (stamp := file_stamp(file)) == NO_FILE:
        raise DataError(file, "", "is missing. Put it there, or correct its name.")
    try:
        folder = cache_folder("records", hashlib.sha256(os.fsencode(file)).hexdigest()[:16])
        # Copies of other versions stay: a job, or another host with this cache, may be reading one.
        copy = folder / "{}-{}-{}.tfrecord".format(*stamp)
        with FileLock(folder / "lock"):
            if not copy.exists():
                _make_copy(file, copy, packed)
    except OSError as error:
        raise DataError(
            file,
            "",
            f"cannot be copied into the cache: {error}. Make room there, point XDG_CACHE_HOME "
            "to another disk, or make a local, unpacked copy yourself.",
        ) from error
    return str(copy)


def _make_copy(file: str, copy: Path, packed: bool) -> None:
    with opened(file) as stream, drafting(copy) as draft, draft.open("wb") as target:
        if packed:
            _unpack(stream, target, file)
        else:
            shutil.copyfileobj(stream, target, 2**24)


def file_stamp(file: str) -> tuple[int, int, int]:
    """Returns a file's size, mtime and ctime. A tool can set back the mtime, but not the ctime.

    For a local file, gfile would give only whole seconds.
    """
    if "://" in file:
        with _gfile_errors(file):
            status = tensorflow().io.gfile.stat(file)
        return status.length, status.mtime_nsec, 0
    try:
        local = os.stat(file)  # noqa: PTH116
    except (OSError, ValueError):
        return NO_FILE
    return local.st_size, local.st_mtime_ns, local.st_ctime_ns


def read_small_text(file: str) -> str:
    """Returns the text of a file that lies beside records, and so may be in a bucket."""
    with opened(file) as stream:
        content = stream.read(MOST_LABEL_MAP_BYTES + 1)
    check_length(file, len(content), MOST_LABEL_MAP_BYTES)
    refuse_lfs_pointer(content, file)
    return as_text(content, file)


def matching(pattern: str) -> list[str]:
    """Returns the files that match a glob, on a disk or in a bucket."""
    if as_unicode(pattern) != pattern:
        # TensorFlow takes only UTF-8.
        return sorted(glob.glob(pattern))  # noqa: PTH207
    with _gfile_errors(pattern):
        try:
            return sorted(tensorflow().io.gfile.glob(pattern))
        except tensorflow().errors.NotFoundError:
            return []


@contextmanager
def opened(file: str) -> Iterator[BinaryIO]:
    if "://" in file:
        with _gfile_errors(file), tensorflow().io.gfile.GFile(file, "rb") as stream:
            yield stream
        return
    try:
        stream = open(file, "rb")  # noqa: PTH123, SIM115
    except OSError as error:
        raise unreadable(file, error) from error
    with stream:
        yield stream


@contextmanager
def _gfile_errors(file: str) -> Iterator[None]:
    errors = tensorflow().errors
    try:
        yield
    except errors.UnimplementedError as error:
        text = "TensorFlow reads gs://, but not this kind of address. Copy the files to a disk."
        raise DataError(file, "", text) from error
    except errors.OpError as error:
        cause = error.message.rpartition("; ")[2]
        raise DataError(file, "", f"cannot be read: {cause}.") from error


def _scan(stream: BinaryIO, record: Record) -> Iterator[tuple[Record, bytes | None]]:
    """Yields `record`, at which the stream stands, and each that follows it."""

    def broken(text: str) -> DataError:
        return DataError(record.file, record.place, text)

    while header := stream.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise broken(f"the file is cut short here. {_COPY_AGAIN}")
        packed_length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(packed_length):
            raise broken(f"the file is damaged from here on, or is no TFRecord. {_COPY_AGAIN}")
        length = int.from_bytes(packed_length, "little")
        if length > MOST_RECORD_BYTES:
            raise broken(f"is above the limit of {MOST_RECORD_BYTES >> 30} GiB for a record.")
        data = stream.read(length)
        checksum = stream.read(_FOOTER_BYTES)
        if len(checksum) < _FOOTER_BYTES:
            raise broken(f"the file is cut short here. {_COPY_AGAIN}")
        is_sound = checksum == _checksum(data)
        yield record, (data if is_sound else None)
        next_offset = record.offset + _HEADER.size + length + _FOOTER_BYTES
        record = Record(record.file, record.number + 1, next_offset, record.packed)


def _unpack(stream: BinaryIO, target: BinaryIO, file: str) -> None:
    """Unpacks record by record, so that another kind of file is refused before it fills a disk."""
    record = Record(file, number=1, offset=0, packed=True)
    try:
        for record, data in _scan(gzip.GzipFile(fileobj=stream, mode="rb"), record):  # type: ignore[arg-type]  # noqa: B020
            if data is None:
                raise DataError(file, record.place, f"its checksum is wrong. {_COPY_AGAIN}")
            target.write(framed(data))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        text = f"the gzip stream is cut short or damaged near here. {_COPY_AGAIN}"
        raise DataError(file, record.place, text) from error


def _checksum(data: bytes) -> bytes:
    """Returns the masked CRC-32C that TFRecords use."""
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return struct.pack("<I", (rotated + 0xA282EAD8) & 0xFFFFFFFF)
