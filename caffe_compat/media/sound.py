"""Carrying a video's sound over to the video that is made from it."""

import logging
from collections.abc import Generator
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

_RATE = 48_000


class SoundTrack:
    """The sound of the file `source`, from the time `start` on its clock, as a new stream of `container`.

    It is encoded anew, since not every container takes every codec. Without sound in `source`, this does nothing.
    """

    def __init__(self, source: Path, start: Fraction, container: Any, codec: str) -> None:
        self._container, self._stream = container, None
        self._written = Fraction(0)
        frames = self._frames = _decoded(source, start)
        self._waiting: Any = next(frames, None)
        if self._waiting is not None:
            self._stream = container.add_stream(codec, rate=_RATE, layout="stereo", bit_rate=160_000)

    def write_until(self, seconds: Fraction) -> None:
        while self._stream and self._waiting is not None and self._written < seconds:
            frame, self._waiting = self._waiting, next(self._frames, None)
            self._written += Fraction(frame.samples, _RATE)
            self._container.mux(self._stream.encode(frame))

    def finish(self) -> None:
        self._frames.close()
        if self._stream:
            self._container.mux(self._stream.encode(None))


def _decoded(source: Path, start: Fraction) -> Generator[Any]:
    """Short stereo frames that follow each other from time 0, with silence where the source has none."""
    import av
    from av.filter import Graph

    try:
        with av.open(source) as container:
            if not isinstance(stream := container.streams.best("audio"), av.AudioStream):
                return
            # Broadcasts change their layout and rate midway, and each kind needs a resampler of its own.
            resamplers: dict[tuple[str, str, int], Any] = {}
            graph, tick = Graph(), Fraction(1, _RATE)
            graph.link_nodes(
                graph.add_abuffer(sample_rate=_RATE, format="fltp", layout="stereo", time_base=tick),
                graph.add("atrim", "start=0"),
                graph.add("aresample", "async=1:first_pts=0:min_hard_comp=0.02"),
                graph.add("asetnsamples", "n=480:p=0"),
                graph.add("abuffersink"),
            ).configure()

            def shifted() -> Generator[Any]:
                for frame in container.decode(stream):
                    kind = frame.format.name, frame.layout.name, frame.rate
                    if kind not in resamplers:
                        resamplers[kind] = av.AudioResampler("fltp", "stereo", _RATE)
                    for each in resamplers[kind].resample(frame):
                        if each.pts is not None:
                            each.pts, each.time_base = round((each.pts * each.time_base - start) / tick), tick
                        yield each

            for frame in chain(shifted(), [None]):
                graph.push(frame)
                yield from _available(graph)
    except av.FFmpegError as error:
        logger.warning("%s: the rest of its sound is left out: %s", source, error.strerror)


def _available(graph: Any) -> Generator[Any]:
    while True:
        try:
            yield graph.pull()
        except BlockingIOError, EOFError:
            return
