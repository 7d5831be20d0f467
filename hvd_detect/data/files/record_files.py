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
)
from hvd_detect.data.problems import DataError
from hvd_detect.system.cache import cache_folder
from hvd_detect.system.limits import MOST_LABEL_MAP_BYTES, MOST_RECORD_BYTES
from hvd_detect.system.quiet_tensorflow import tensorflow

# The data's length and that length's checksum; then come the data, and its checksum.
_HEADER = struct.Struct("<8s4s")
_FOOTER_BYTES = 4
NO_FILE = (-1, -1, -1)
_COPY_AGAIN = "Copy the file again, or make it again and close the writer at the end."


class Record(NamedTuple):
    file: str
    number: int  # from 1
    offset: int  # in the file, once unpacked
    packed: bool  # by gzip
    image_name: str = ""
    image_checksum: int = 0

    @property
    def place(self) -> str:
        return f"record {self.number}" + (f" ({self.image_name})" if self.image_name else "")


def scan_records(file: str) -> Iterator[tuple[Record, bytes | None]]:
    """Each record, with None for data whose checksum is wrong. Raises where the framing breaks."""
    with opened(file) as stream:
        start = stream.read(len(LFS_POINTER))
    refuse_lfs_pointer(start, file)
    packed = start.startswith(b"\x1f\x8b") and _checksum(start[:8]) != start[8 : _HEADER.size]
    # The file may have changed since this process last read it.
    local_file.cache_clear()
    with opened(local_file(file, packed)) as stream:
        yield from _scan(stream, Record(file, 1, 0, packed))


def holds_one_record(file: str) -> bool:
    with opened(file) as stream:
        length = int.from_bytes(stream.read(8), "little")
    return file_stamp(file)[0] == _HEADER.size + length + _FOOTER_BYTES


def read_record(record: Record) -> Any:
    """A record's features, by key."""
    file = local_file(record.file, record.packed)
    try:
        # For one record, gfile would fill a buffer many times its size.
        with open(file, "rb") as stream:  # noqa: PTH123
            stream.seek(record.offset)
            _, data = next(_scan(stream, record), (None, None))
    except OSError as error:
        raise DataError(file, "", f"cannot be read: {error.strerror}.") from error
    return features_of(record, data)


def features_of(record: Record, data: bytes | None) -> Any:
    if data is None:
        raise DataError(record.file, record.place, f"its checksum is wrong. {_COPY_AGAIN}")
    try:
        features = tensorflow().train.Example.FromString(data).features.feature
    except DecodeError as error:
        raise DataError(record.file, record.place, "is not a tf.train.Example.") from error
    if "image" in features and not features["image/encoded"].bytes_list.value:
        # As TensorFlow Datasets names it.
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
    length = struct.pack("<Q", len(data))
    return length + _checksum(length) + data + _checksum(data)


@cache
def local_file(file: str, packed: bool) -> str:
    """A file that can be read at random: this one, or a copy that each host makes in its cache.

    Gzip must be unpacked. From a bucket, each opening would fetch 64 MB.
    """
    if not packed and "://" not in file:
        return file
    if (stamp := file_stamp(file)) == NO_FILE:
        raise DataError(file, "", "is missing. Put it there, or correct its name.")
    try:
        folder = cache_folder("records", hashlib.sha256(os.fsencode(file)).hexdigest()[:16])
        # Copies of other versions stay: a job, or another host with this cache, may be reading one.
        copy, partial = folder / "{}-{}-{}.tfrecord".format(*stamp), folder / "partial"
        with FileLock(folder / "lock"):
            if not copy.exists():
                with opened(file) as stream, partial.open("wb") as target:
                    if packed:
                        _unpack(stream, target, file)
                    else:
                        shutil.copyfileobj(stream, target, 2**24)
                partial.rename(copy)
    except OSError as error:
        raise DataError(
            file,
            "",
            f"cannot be copied into the cache: {error}. Make room there, point XDG_CACHE_HOME "
            "to another disk, or make a local, unpacked copy yourself.",
        ) from error
    return str(copy)


def file_stamp(file: str) -> tuple[int, int, int]:
    """Its size and times. A tool can set back when it was modified, but not when it was changed.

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
    """The text of a file that lies beside records, and so may be in a bucket."""
    with opened(file) as stream:
        content = stream.read(MOST_LABEL_MAP_BYTES + 1)
    check_length(file, len(content), MOST_LABEL_MAP_BYTES)
    refuse_lfs_pointer(content, file)
    return as_text(content, file)


def matching(pattern: str) -> list[str]:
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
        raise DataError(file, "", f"cannot be read: {error.strerror}.") from error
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
        raise DataError(
            file, "", f"cannot be read: {error.message.rpartition('; ')[2]}."
        ) from error


def _scan(stream: BinaryIO, record: Record) -> Iterator[tuple[Record, bytes | None]]:
    def broken(text: str) -> DataError:
        return DataError(record.file, record.place, text)

    while header := stream.read(_HEADER.size):
        if len(header) < _HEADER.size:
            raise broken(f"the file is cut short here. {_COPY_AGAIN}")
        packed_length, checksum = _HEADER.unpack(header)
        if checksum != _checksum(packed_length):
            raise broken(f"the file is damaged from here on, or is no TFRecord. {_COPY_AGAIN}")
        if (length := int.from_bytes(packed_length, "little")) > MOST_RECORD_BYTES:
            raise broken(f"is above the limit of {MOST_RECORD_BYTES >> 30} GiB for a record.")
        data, checksum = stream.read(length), stream.read(_FOOTER_BYTES)
        if len(checksum) < _FOOTER_BYTES:
            raise broken(f"the file is cut short here. {_COPY_AGAIN}")
        yield record, data if checksum == _checksum(data) else None
        following = record.offset + _HEADER.size + length + _FOOTER_BYTES
        record = Record(record.file, record.number + 1, following, record.packed)


def _unpack(stream: BinaryIO, target: BinaryIO, file: str) -> None:
    """Record by record, so that what is no TFRecord is refused before it fills the disk."""
    record = Record(file, 1, 0, True)
    try:
        for record, data in _scan(gzip.GzipFile(fileobj=stream, mode="rb"), record):  # type: ignore[arg-type]  # noqa: B020
            if data is None:
                raise DataError(file, record.place, f"its checksum is wrong. {_COPY_AGAIN}")
            target.write(framed(data))
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        text = f"the gzip stream is cut short or damaged near here. {_COPY_AGAIN}"
        raise DataError(file, record.place, text) from error


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
