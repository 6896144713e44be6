"""Whether a video file is cut short. FFmpeg reads such a file to its last frame without complaint.

Containers are chains of blocks that state their sizes, so a cut file ends inside a block. Stated durations cannot tell
as much: sound may outlast the pictures, and a last frame may be held for any time.
"""

import mmap
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from caffe_compat.files import explained

_ASF_OBJECTS = (bytes.fromhex("3026b2758e66cf11"), bytes.fromhex("3626b2758e66cf11"))  # header and data
_MATROSKA_SEGMENT = bytes.fromhex("18538067")
_LONGEST_HEADER = 27 + 255  # Ogg's
_SLACK = {"avi": 9, "flv": 4}  # bytes that writers miscount: RIFF's own header and padding, and FLV's last link
_LONGEST_GROUP = 1000  # packets from one keyframe on


class TruncationCheck:
    """Give `add` each packet of the file, with the frames that it decoded to, and then ask `is_cut`."""

    def __init__(self, path: Path, stream: Any) -> None:
        self.path, self.stream = path, stream
        self.demuxer: str = stream.container.format.name.partition(",")[0]
        self.seconds = 0.0  # the end of the longest stream
        self.bytes_read = 0
        self.ends_corrupt = False
        self.last_group: list[Any] = []

    def add(self, packet: Any, frames: Sequence[Any]) -> None:
        if packet.pts is not None:
            self.seconds = max(self.seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        if packet.size and packet.stream.index == self.stream.index:
            self.bytes_read, self.ends_corrupt = (packet.pos or 0) + packet.size, False
            if packet.is_keyframe or len(self.last_group) >= _LONGEST_GROUP:
                self.last_group = []
            if self.demuxer == "mpegts":
                self.last_group.append(packet)
        self.ends_corrupt |= any(frame.is_corrupt for frame in frames)

    def is_cut(self) -> bool:
        size, stated_seconds = self.path.stat().st_size, (self.stream.container.duration or 0) / 1e6
        return (
            _ends_inside_a_block(self.path, self.demuxer)
            or (self.demuxer in ("mpeg", "mpegts") and self._ends_inside_a_frame())  # these may end after any block
            or (self.demuxer == "yuv4mpegpipe" and self.bytes_read < size)
            or (self.demuxer == "mov" and any(entry.pos + entry.size > size for entry in self.stream.index_entries))
            or (self.seconds < 0.95 * stated_seconds and _ends_in_zeros(self.path))
        )

    def _ends_inside_a_frame(self) -> bool:
        """H.264 and HEVC decoders often read on past a cut unawares. Then bytes added at the end change the picture."""
        if self.ends_corrupt or not self.last_group or self.stream.codec_context.name not in ("h264", "hevc"):
            return self.ends_corrupt
        return self._checksums(b"") != self._checksums(b"\x55" * 64)

    def _checksums(self, ending: bytes) -> list[int]:
        import av

        decoder: Any = av.CodecContext.create(self.stream.codec_context.name, "r")
        decoder.thread_count = 1  # with more, what stands in for missing data varies
        *earlier, last = map(bytes, self.last_group)
        frames = (
            frame for packet in (*map(av.Packet, (*earlier, last + ending)), None) for frame in decoder.decode(packet)
        )
        try:
            return [zlib.crc32(frame.to_ndarray(format="gray").tobytes()) for frame in frames]
        except av.FFmpegError:  # the group cannot be decoded alone
            return []


def _ends_inside_a_block(path: Path, demuxer: str) -> bool:
    """`demuxer` is FFmpeg's name for the container. Other data may follow the blocks."""
    with explained("read", path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if demuxer == "mpegts":  # packets of one size, each starting with G; 192-byte ones have a time before that
            return not any(data[-188 - tail :: -188 - gap][:3] == b"GGG" for gap, tail in ((0, 0), (4, 0), (16, 16)))
        if (block_size := _BLOCK_SIZES.get(demuxer)) is None:
            return False
        position, head = 0, b""
        while position < len(data):
            head = data[position : position + _LONGEST_HEADER].ljust(_LONGEST_HEADER, b"\0")
            if not (size := block_size(head)):
                return demuxer == "mpeg" and len(data) - position < 4  # less than a start code
            position += size
            if head.startswith(_MATROSKA_SEGMENT) and size > 12:
                break
        return position > len(data) + _SLACK.get(demuxer, 0) or (
            demuxer == "ogg" and not head[5] & 4
        )  # Ogg marks its last page


def _ends_in_zeros(path: Path) -> bool:
    """As a download does that reserved its space and then stopped."""
    with explained("read", path), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 256))
        return not any(file.read())


# Each gives the bytes from a block's start to the next block, or 0 if it knows no such block. A block that was written
# to a pipe has no size yet, and then the next block is its first child.


def _mp4(head: bytes) -> int:
    size = int.from_bytes(head[:4])
    known = head[4:8] in b"ftyp styp moov moof mdat free skip wide uuid sidx meta mfra pnot".split()
    return (int.from_bytes(head[8:16]) if size == 1 else size) if known else 0


def _matroska(head: bytes) -> int:
    start = 9 - head[0].bit_length()
    length = 9 - head[start].bit_length()
    if start > 4 or length > 8:
        return 0
    unknown = 2 ** (7 * length) - 1
    size = int.from_bytes(head[start : start + length]) & unknown
    return start + length + (0 if size == unknown else size)


def _avi(head: bytes) -> int:
    size = int.from_bytes(head[4:8], "little")
    if head[:4] in (b"RIFF", b"LIST") and size in (0, 2**32 - 1):
        return 12
    return 8 + size + size % 2 if head[:4] in (b"RIFF", b"LIST", b"JUNK") or head[:2].isdigit() else 0


def _asf(head: bytes) -> int:
    return int.from_bytes(head[16:24], "little") if head.startswith(_ASF_OBJECTS) else 0


def _flv(head: bytes) -> int:
    if head.startswith(b"FLV"):
        return int.from_bytes(head[5:9]) + 4
    return 15 + int.from_bytes(head[1:4]) if head[0] in (8, 9, 18) else 0


def _ogg(head: bytes) -> int:
    return 27 + head[26] + sum(head[27 : 27 + head[26]]) if head.startswith(b"OggS") else 0


def _mpeg(head: bytes) -> int:
    if head.startswith(b"\0\0\1\xba"):
        return 14 + head[13] % 8 if head[4] >> 6 == 1 else 12
    return 6 + int.from_bytes(head[4:6]) if head.startswith(b"\0\0\1") and head[3] > 0xBA else 0


_BLOCK_SIZES: dict[str, Callable[[bytes], int]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "asf": _asf,
    "flv": _flv,
    "ogg": _ogg,
    "mpeg": _mpeg,
}
