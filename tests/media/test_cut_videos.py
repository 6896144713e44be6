"""A cut video is an error in every container, and a whole one never is."""

from fractions import Fraction

import av
import numpy as np
import pytest

from caffe_compat import CaffeCompatError
from caffe_compat.media.video import Video

FRAMES = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
KINDS = {
    "a.mkv": ("libx264", "aac", {}),
    "live.mkv": ("libx264", "aac", {"live": "1"}),
    "a.webm": ("libvpx", "libopus", {}),
    "a.mp4": ("libx264", "aac", {"movflags": "faststart"}),
    "fragments.mp4": ("libx264", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    "a.mov": ("mjpeg", "pcm_s16le", {"movflags": "faststart"}),
    "a.avi": ("mpeg4", "mp2", {}),
    "a.flv": ("flv", "aac", {}),
    "a.wmv": ("wmv2", "mp2", {}),
    "a.ogv": ("libvpx", "libopus", {}),
    "a.mpg": ("mpeg2video", "mp2", {}),
    "a.vob": ("mpeg2video", "mp2", {}),
    "a.ts": ("libx264", "aac", {}),
    "hevc.ts": ("libx265", "aac", {}),
    "mpeg2.ts": ("mpeg2video", "mp2", {}),
    "a.m2ts": ("libx264", "ac3", {}),
    "a.y4m": ("rawvideo", None, {}),
}


def record(path, seconds_of_sound=0.0, stamps=range(20)):
    video_codec, sound_codec, options = KINDS[path.name]
    with av.open(str(path), "w", options=options) as container:
        video = container.add_stream(video_codec, rate=25, width=64, height=48)
        video.codec_context.pix_fmt = "yuvj420p" if video_codec == "mjpeg" else "yuv420p"
        sound = (
            container.add_stream(sound_codec, rate=48000, layout="mono") if seconds_of_sound and sound_codec else None
        )
        for stamp, picture in zip(stamps, FRAMES, strict=True):
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = stamp, Fraction(1, 25)
            container.mux(video.encode(frame))
        container.mux(video.encode(None))
        if sound:
            silence = av.AudioFrame.from_ndarray(np.zeros((1, int(48000 * seconds_of_sound)), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 48000, 0
            container.mux([*sound.encode(silence), *sound.encode(None)])
    return path.read_bytes()


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("sound", [0, 0.8])
def test_a_cut_video_is_an_error(tmp_path, name, sound):
    whole = record(tmp_path / name, sound)
    assert len(list(Video(tmp_path / name))) == 20
    for share in (0.3, 0.5, 0.7):
        (tmp_path / name).write_bytes(whole[: int(len(whole) * share) | 1])  # odd, so never between MPEG's blocks
        with pytest.raises(CaffeCompatError, match=r"cut short|cannot read|no frame"):
            list(Video(tmp_path / name))


@pytest.mark.parametrize("name", ["a.ts", "hevc.ts", "mpeg2.ts"])
def test_a_transport_stream_cut_between_two_packets_of_a_frame_is_an_error(tmp_path, name):
    whole = record(tmp_path / name)
    with av.open(str(tmp_path / name)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for start in starts[5::5]:
        (tmp_path / name).write_bytes(whole[: start + 2 * 188])
        with pytest.raises(CaffeCompatError, match=r"cut short|cannot read"):
            list(Video(tmp_path / name))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi", "a.flv"])
def test_a_download_that_reserved_its_space_is_an_error(tmp_path, name):
    whole = record(tmp_path / name, 0.8)
    (tmp_path / name).write_bytes(whole[: len(whole) // 3].ljust(len(whole), b"\0"))
    with pytest.raises(CaffeCompatError, match=r"cut short|cannot read"):
        list(Video(tmp_path / name))


@pytest.mark.parametrize("name", KINDS)
def test_a_variable_rate_and_longer_sound_are_no_cut(tmp_path, name):
    record(tmp_path / name, 5, [*range(10), *range(20, 47, 3), 90])
    assert len(list(Video(tmp_path / name))) == 20


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.avi"])
@pytest.mark.parametrize("trailer", [b"a camera's own notes", bytes(4096)], ids=["text", "zeros"])
def test_data_after_the_video_is_no_cut(tmp_path, name, trailer):
    (tmp_path / name).write_bytes(record(tmp_path / name, 2) + trailer)
    assert len(list(Video(tmp_path / name))) == 20
