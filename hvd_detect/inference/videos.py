"""Reads a video's frames, and writes drawn ones with the same timing, through FFmpeg."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from hvd_detect.system.output_files import MARK

VIDEO_SUFFIXES = {".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv"}
# A playlist under a video's name would have FFmpeg open other files and addresses.
_CONTAINERS = "asf,avi,flv,h264,hevc,m4v,matroska,mov,mpeg,mpegts,mpegvideo"
_TICK = Fraction(1, 90000)
_USUAL_RATE = Fraction(25)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds since the first frame
    pixels: np.ndarray  # upright


class Video:
    """Its frames, as far as they can be read. `fault` then says what went wrong, if anything."""

    def __init__(self, path: Path) -> None:
        self.path, self.fault, self.rate, self.length = path, "", _USUAL_RATE, 0

    def __iter__(self) -> Iterator[Frame]:
        import av  # only here, since it loads a hundred libraries

        number, first = -1, None
        try:
            options = {"format_whitelist": _CONTAINERS}
            with av.open(
                str(self.path.absolute()), options=options, metadata_errors="ignore"
            ) as file:
                if not file.streams.video:
                    self.fault = f"{self.path} holds no pictures. It is skipped."
                    return
                stream = file.streams.video[0]
                self.rate, self.length = stream.guessed_rate or self.rate, stream.frames
                for number, frame in enumerate(file.decode(stream)):
                    time = float(number / self.rate) if frame.time is None else frame.time
                    first = time if first is None else first
                    yield Frame(number, time - first, _upright(frame, stream.sample_aspect_ratio))
        except av.FFmpegError as error:
            rest = f"after frame {number}" if number >= 0 else "as a video"
            self.fault = f"{self.path} cannot be read {rest}: {error.strerror}. That is skipped."


def _upright(frame: Any, pixel_aspect: Fraction | None) -> np.ndarray:
    """As a player shows it: a phone stores its frames sideways, and a DVD's pixels are oblong."""
    width = round(frame.width * (pixel_aspect or 1))
    pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


class VideoWriter:
    def __init__(self, file: Any, video: Video) -> None:
        self._file, self._video, self._last = file, video, -1
        self.stream: Any = None

    def add(self, picture: Image.Image, time: float) -> None:
        import av

        if not self.stream:
            self.stream = self._file.add_stream("libx264", self._video.rate, {"preset": "veryfast"})
            # Players want colour at half the resolution, and so even sides.
            self.stream.width, self.stream.height = (side + side % 2 for side in picture.size)
            self.stream.pix_fmt, self.stream.codec_context.time_base = "yuv420p", _TICK
        frame = av.VideoFrame.from_image(picture)
        self._last = frame.pts = max(round(time / _TICK), self._last + 1)
        frame.time_base = _TICK
        self._file.mux(self.stream.encode(frame))


@contextmanager
def writing_video(path: Path, source: Video) -> Iterator[VideoWriter]:
    """H.264 in MP4, without sound."""
    import av

    with av.open(str(path.absolute()), "w", "mp4") as file:
        file.metadata["comment"] = MARK
        yield (writer := VideoWriter(file, source))
        if writer.stream:
            file.mux(writer.stream.encode())
