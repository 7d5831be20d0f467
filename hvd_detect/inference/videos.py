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
_TICK = Fraction(1, 90000)  # the unit of time in a video that we write, in seconds
_USUAL_RATE = Fraction(25)


class Frame(NamedTuple):
    number: int  # from 0
    time: float  # seconds since the first frame
    pixels: np.ndarray  # upright


class Video:
    """Yields a video's frames, as far as they can be read. Reading fills in its attributes."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fault = ""  # a warning, if the video could not be read to its end
        self.rate = _USUAL_RATE  # in frames per second
        self.length = 0  # in frames, or 0 if the file does not say

    def __iter__(self) -> Iterator[Frame]:
        import av  # only here, since it loads a hundred libraries

        number = -1
        start_time = None
        options = {"format_whitelist": _CONTAINERS}
        try:
            with av.open(
                str(self.path.absolute()), options=options, metadata_errors="ignore"
            ) as file:
                if not file.streams.video:
                    self.fault = f"{self.path} holds no pictures. It is skipped."
                    return
                stream = file.streams.video[0]
                self.rate = stream.guessed_rate or self.rate
                self.length = stream.frames
                for number, frame in enumerate(file.decode(stream)):
                    time = float(number / self.rate) if frame.time is None else frame.time
                    if start_time is None:
                        start_time = time
                    pixels = _upright(frame, stream.sample_aspect_ratio)
                    yield Frame(number, time - start_time, pixels)
        except av.FFmpegError as error:
            where = f"after frame {number}" if number >= 0 else "as a video"
            self.fault = f"{self.path} cannot be read {where}: {error.strerror}. That is skipped."


def _upright(frame: Any, pixel_aspect: Fraction | None) -> np.ndarray:
    """Returns a frame's pixels as a player shows them.

    A phone stores its frames sideways, and a DVD's pixels are oblong.
    """
    width = round(frame.width * (pixel_aspect or 1))
    pixels = frame.to_ndarray(format="rgb24", width=width, height=frame.height)
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))


class VideoWriter:
    """Encodes pictures as the frames of a video. The first picture decides the video's size."""

    def __init__(self, file: Any, source: Video) -> None:
        self._file = file
        self._source = source
        self._stream: Any = None
        self._last_tick = -1

    def add(self, picture: Image.Image, time: float) -> None:
        """Adds a frame that is shown `time` seconds after the start."""
        import av

        if not self._stream:
            self._stream = self._new_stream(*picture.size)
        # The encoder needs each frame to come later than the one before.
        self._last_tick = max(round(time / _TICK), self._last_tick + 1)
        frame = av.VideoFrame.from_image(picture)
        frame.pts = self._last_tick
        frame.time_base = _TICK
        self._file.mux(self._stream.encode(frame))

    def finish(self) -> None:
        """Writes the frames that the encoder still holds."""
        if self._stream:
            self._file.mux(self._stream.encode())

    def _new_stream(self, width: int, height: int) -> Any:
        stream = self._file.add_stream("libx264", self._source.rate, {"preset": "veryfast"})
        # Players want colour at half the resolution, which needs even sides.
        stream.width = width + width % 2
        stream.height = height + height % 2
        stream.pix_fmt = "yuv420p"
        stream.codec_context.time_base = _TICK
        return stream


@contextmanager
def writing_video(path: Path, source: Video) -> Iterator[VideoWriter]:
    """Opens a new video with the frame rate of `source`: H.264 in MP4, without sound."""
    import av

    with av.open(str(path.absolute()), "w", "mp4") as file:
        file.metadata["comment"] = MARK
        writer = VideoWriter(file, source)
        yield writer
        writer.finish()
