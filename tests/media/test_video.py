from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caffe_compat import CaffeCompatError
from caffe_compat.media.video import Timing, Video, write_video

av = pytest.importorskip("av")


def quarters(height=48, width=64):
    picture = np.zeros((height, width, 3), np.uint8)
    picture[: height // 2, : width // 2] = (200, 40, 40)
    picture[: height // 2, width // 2 :] = (40, 200, 40)
    picture[height // 2 :, width // 2 :] = (255, 255, 255)
    return picture


def corners(picture):
    return picture[[4, 4, -5, -5], [4, -5, 4, -5]].astype(int)


def record(path, prepare=lambda stream: None, **conversion):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=10, width=64, height=48)
        prepare(stream)
        frame = av.VideoFrame.from_ndarray(quarters(), format="rgb24").reformat(format="yuv420p", **conversion)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return next(iter(Video(path))).image


@pytest.mark.parametrize("name", ["a.mp4", "клип: 1.MOV", "a.mkv", "a.webm", "a.avi"])
@pytest.mark.parametrize("size", [(48, 64), (33, 47)])
def test_size_length_rate_and_colours_survive(tmp_path, name, size):
    with write_video(tmp_path / name, Timing(Fraction(30000, 1001))) as add:
        for _ in range(7):
            add(quarters(*size))
    video = Video(tmp_path / name)
    frames = list(video)
    assert [frame.image.shape for frame in frames] == [(*size, 3)] * 7
    assert float(video.timing.rate) == pytest.approx(29.97, abs=0.01)
    np.testing.assert_allclose(corners(frames[3].image), corners(quarters(*size)), atol=6)


def test_variable_rate_keeps_every_time(tmp_path):
    times = [Fraction(time, 1000) for time in (0, 20, 120, 130, 500, 600)]
    with write_video(tmp_path / "a.mp4", Timing(Fraction(10), Fraction(1, 1000))) as add:
        for time in times:
            add(quarters(), time, Fraction(1, 10))
    assert [frame.time for frame in Video(tmp_path / "a.mp4")] == times
    with av.open(str(tmp_path / "a.mp4")) as container:
        assert container.duration == 700_000


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_phone_clips_come_out_upright(tmp_path, degrees, mirrored):
    image = record(tmp_path / "a.mp4", lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    expected = np.rot90(quarters(), degrees // 90)[:, :: -1 if mirrored else 1]
    assert image.shape == expected.shape
    np.testing.assert_allclose(corners(image), corners(expected), atol=6)


def test_hd_colours_and_wide_pixels_are_honoured(tmp_path):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.sample_aspect_ratio = 1, Fraction(3, 2)

    image = record(tmp_path / "a.mp4", prepare, dst_colorspace="ITU709")
    assert image.shape == (48, 96, 3)
    np.testing.assert_allclose(corners(image), corners(quarters()), atol=6)


def test_tags_in_an_old_encoding_and_a_name_like_a_pattern_do_no_harm(tmp_path):
    record(tmp_path / "a.mkv", lambda stream: stream.metadata.update(title="Cafe de Flore"))
    (tmp_path / "100%d.mkv").write_bytes((tmp_path / "a.mkv").read_bytes().replace(b"Cafe de", b"Caf\xe9 de"))
    (frame,) = Video(tmp_path / "100%d.mkv")
    np.testing.assert_allclose(corners(frame.image), corners(quarters()), atol=6)


def test_an_interrupted_video_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_video(tmp_path / "a.mp4") as add:
        add(quarters())
        raise KeyboardInterrupt
    with pytest.raises(CaffeCompatError, match="one size"), write_video(tmp_path / "a.mp4") as add:
        add(quarters())
        add(quarters(50, 50))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("content", [b"", b"<html>not found</html>"])
def test_a_file_that_is_no_video_is_named(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(CaffeCompatError, match=r"a\.mp4: cannot read this video"):
        list(Video(tmp_path / "a.mp4"))


@pytest.mark.parametrize("name", ["car-detection.mp4", "asl_gestures/walk.mkv"])
def test_a_cut_video_says_so(shared, tmp_path, name):
    whole = shared / "data/clips" / name
    (tmp_path / whole.name).write_bytes(whole.read_bytes()[: whole.stat().st_size // 8])
    with pytest.raises(CaffeCompatError, match=r"cut short|cannot read"):
        list(Video(tmp_path / whole.name))


def test_matroskas_rounded_times_give_a_steady_rate_again(tmp_path):
    with write_video(tmp_path / "a.mkv", Timing(Fraction(30))) as add:
        for _ in range(8):
            add(quarters())
    video = Video(tmp_path / "a.mkv")
    with write_video(tmp_path / "a.mp4", video.timing) as add:
        for frame in video:
            add(*frame)
    assert Video(tmp_path / "a.mp4").timing.rate == 30


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@given(data=st.data())
def test_damaged_videos_give_frames_or_our_error(tmp_path_factory, damage, suffix, data):
    path = tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    record(path)
    path.write_bytes(damage(path.read_bytes(), data))
    try:
        assert all(frame.image.shape[2] == 3 for frame in Video(path))
    except CaffeCompatError as error:
        assert path.name in str(error)
