"""Video in and out, a frame at a time, through PyAV. It is imported only when a video is opened."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import PathLike, atomic_path
from caffe_compat.media import Array, Picture
from caffe_compat.media.images import resize
from caffe_compat.media.live import is_live, open_live
from caffe_compat.media.sound import SoundTrack
from caffe_compat.media.truncation import TruncationCheck

_SUFFIXES = ".mp4 .m4v .mov .3gp .3g2 .f4v .mkv .webm .avi .mpg .mpeg .vob .ts .mts .m2ts .m2t .wmv .asf .flv .ogv .y4m"
VIDEO_SUFFIXES = frozenset(_SUFFIXES.split())
_H264 = ("libx264", {"crf": "18", "preset": "veryfast"})
ENCODERS = {
    **dict.fromkeys((".mp4", ".m4v", ".mov", ".mkv", ".avi"), _H264),
    ".webm": ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6"}),
}
DEFAULT_RATE = Fraction(25)
_MILLISECOND = Fraction(1, 1000)
_SMPTE_170M, _LIMITED_RANGE = 6, 1  # FFmpeg's codes for the matrix and range with which PyAV turns RGB into YUV


class Timing(NamedTuple):
    """Frames a second on average, and the unit in seconds in which frames' times are whole numbers."""

    rate: Fraction = DEFAULT_RATE
    tick: Fraction | None = None


class VideoFrame(NamedTuple):
    """A picture, and when and for how long it is shown, in seconds from the first frame."""

    image: Picture
    time: Fraction
    duration: Fraction


class Span(NamedTuple):
    """A part of a video, in seconds from its first frame."""

    start: Fraction = Fraction(0)
    end: Fraction | None = None


WHOLE = Span()


class Video:
    """A file, a pipe or a camera. Iterating gives its frames as a player shows them: upright, with square pixels."""

    def __init__(self, path: PathLike, span: Span = WHOLE) -> None:
        self.path, self.span, self.is_live = Path(path), span, is_live(Path(path))
        self._live: Any = None
        # Once iterating has begun: the frames before the span, and the first one's time on the container's clock.
        self.skipped, self.start_time = 0, Fraction(0)
        with self._stream(keep_open=self.is_live) as stream:
            rate, tick = Fraction(stream.average_rate or stream.guessed_rate or DEFAULT_RATE), stream.time_base
            self.length: int | None = stream.frames or None  # as the header claims; many containers do not say
        # Matroska rounds times to milliseconds. A finer clock lets a steady rate be steady again.
        self._rounded = tick == _MILLISECOND and rate.numerator <= 120_000
        self.timing = Timing(rate, Fraction(1, math.lcm(1000, rate.numerator)) if self._rounded else tick)

    def __iter__(self) -> Iterator[VideoFrame]:
        first, self.skipped = None, 0
        with self._stream() as stream:
            for frame, origin, time in self._timed(stream):
                if time < self.span.start:
                    self.skipped += 1
                    continue
                if self.span.end is not None and time >= self.span.end:
                    break
                image = _as_shown(frame, stream.sample_aspect_ratio)
                duration = self._steadied(frame.duration * stream.time_base) or 1 / self.timing.rate
                if first is None:
                    first, self.start_time = VideoFrame(image, time, duration), origin + time
                # A stream may change its size, but a player's window stays.
                yield VideoFrame(resize(image, *first.image.shape[:2]), time - first.time, duration)
        if first is None:
            why = "between the start and the end that were asked for" if self.skipped else "that can be decoded"
            raise CaffeCompatError(f"{self.path}: this video has no frame {why}")

    def _timed(self, stream: Any) -> Iterator[tuple[Any, Fraction, Fraction]]:
        """Each frame, with the first one's time and its own since then, which always rises."""
        origin, time = None, Fraction(0)
        for frame in _decoded(self.path, stream, self.is_live):
            stamp = (frame.pts or 0) * stream.time_base
            if origin is None:
                origin = stamp
            else:
                stated = self._steadied(stamp - origin)
                time = stated if stated > time else time + 1 / self.timing.rate
            yield frame, origin, time

    def _steadied(self, seconds: Fraction) -> Fraction:
        on_the_beat = round(seconds * self.timing.rate) / self.timing.rate
        return on_the_beat if self._rounded and abs(seconds - on_the_beat) < _MILLISECOND else seconds

    @contextmanager
    def _stream(self, keep_open: bool = False) -> Iterator[Any]:
        import av

        try:
            if self.is_live:
                self._live = self._live or open_live(self.path)
            # As a Path, so that FFmpeg never takes a name for a network address or a pattern of names.
            container = self._live or av.open(self.path)
            with nullcontext() if keep_open else container:
                stream = container.streams.best("video")
                if stream is None:
                    raise CaffeCompatError(f"{self.path}: there is no video in this file")
                if stream.codec_context is None or stream.time_base is None:
                    raise CaffeCompatError(f"{self.path}: cannot read this video: FFmpeg does not know its codec")
                yield stream
        except av.FFmpegError as error:
            raise CaffeCompatError(f"{self.path}: cannot read this video: {error.strerror}") from error


def _decoded(path: Path, stream: Any, is_live: bool) -> Iterator[Any]:
    """The stream's frames, and then an error if the file is cut short."""
    if is_live:  # threads would hold frames back
        yield from stream.container.decode(stream)
        return
    stream.codec_context.thread_type = "AUTO"
    check, count = TruncationCheck(path, stream), 0
    for packet in stream.container.demux():
        frames = packet.decode() if packet.stream.index == stream.index else []
        check.add(packet, frames)
        count += len(frames)
        yield from frames
    if count and check.is_cut():
        raise CaffeCompatError(f"{path}: cut short: the file breaks off after {count:,} frames")


def _as_shown(frame: Any, pixel_aspect: Fraction | None) -> Picture:
    image = frame.to_ndarray(format="rgb24")
    if pixel_aspect and 1 / 4 <= pixel_aspect <= 4:
        image = resize(image, frame.height, max(1, round(frame.width * pixel_aspect)))
    # `frame.rotation` would miss mirroring. The matrix shows the pixel (x, y) at (a x + c y, b x + d y).
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        if abs(b) > abs(a):
            image, a, d = cv2.transpose(image), c, b
        image = image[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
    return np.ascontiguousarray(image)


@contextmanager
def write_video(
    path: PathLike, timing: Timing | None = None, sound: Video | None = None
) -> Iterator[Callable[..., None]]:
    """Gives `add(image, time=None, duration=None)`, for uint8 grey or RGB. The file appears when the block succeeds.

    Frames without a time follow each other at `timing.rate`. `sound` is the video that the frames come from, if its
    sound is to be kept.
    """
    import av

    suffix = Path(path).suffix.lower()
    if suffix not in ENCODERS:
        raise CaffeCompatError(f"{path}: cannot write this kind of video; use one of {' '.join(ENCODERS)}")
    timing = timing or Timing()
    if suffix == ".avi":  # it has no timestamps, and pads a fine clock with empty frames
        timing = Timing(timing.rate)
    with atomic_path(path) as draft:
        try:
            container = av.open(draft, "w")
            try:
                encoder = _Encoder(path, container, timing, sound)
                yield encoder.add
                encoder.finish()
                container.close()
            finally:
                with suppress(av.FFmpegError):
                    container.close()
        except av.FFmpegError as error:
            raise CaffeCompatError(f"{path}: cannot write this video: {error.strerror}") from error


class _Encoder:
    def __init__(self, path: PathLike, container: Any, timing: Timing, source: Video | None) -> None:
        self.path, self.container, self.rate = path, container, timing.rate
        self.tick = timing.tick or 1 / timing.rate
        self.stream: Any = None
        self.source = source
        self.sound: SoundTrack | None = None
        self.last_stamp = -1
        self.next_time = Fraction(0)
        self.durations: dict[int, int] = {}  # of the frames inside the encoder, which forgets them

    def add(self, image: Array, time: Fraction | None = None, duration: Fraction | None = None) -> None:
        import av

        height, width = image.shape[:2]
        if self.stream is None:
            self._start(height, width)
        context = self.stream.codec_context
        if (height, width) != (context.height, context.width):
            raise CaffeCompatError(
                f"{self.path}: a video has one size, but a frame of {width}x{height} follows those of "
                f"{context.width}x{context.height}; write to a folder instead"
            )
        time, duration = self.next_time if time is None else time, duration or 1 / self.rate
        rgb = cv2.cvtColor(image, cv2.COLOR_GRAY2RGB) if image.ndim == 2 else image
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(rgb, np.uint8), format="rgb24")
        frame.pts = self.last_stamp = max(round(time / self.tick), self.last_stamp + 1)
        frame.time_base = self.tick
        self.durations[self.last_stamp] = max(1, round(duration / self.tick))
        self.next_time = time + duration
        self._mux(frame)
        if self.sound:
            self.sound.write_until(self.next_time)

    def finish(self) -> None:
        if self.stream is None:
            raise CaffeCompatError(f"{self.path}: there is no frame to write")
        self._mux(None)
        if self.sound:
            self.sound.finish()

    def _start(self, height: int, width: int) -> None:
        codec, options = ENCODERS[Path(self.path).suffix.lower()]
        stream = self.stream = self.container.add_stream(codec, rate=self.rate, options=dict(options))
        context = stream.codec_context
        context.height, context.width = height, width
        # H.264's usual half-size colour planes need even sides. Full planes keep an odd size as it is.
        context.pix_fmt = "yuv444p" if codec == _H264[0] and (height % 2 or width % 2) else "yuv420p"
        stream.time_base = context.time_base = self.tick
        context.colorspace, context.color_range = _SMPTE_170M, _LIMITED_RANGE
        context.max_b_frames = 0  # with reordered frames, MP4 misplaces the end of variable-rate video
        if self.source and not self.source.is_live:
            sound_codec = "aac" if codec == _H264[0] else "libopus"
            self.sound = SoundTrack(self.source.path, self.source.start_time, self.container, sound_codec)

    def _mux(self, frame: Any) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self.durations.pop(packet.pts, 0)
            self.container.mux(packet)
