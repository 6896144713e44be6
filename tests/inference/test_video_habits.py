"""Sound, parts of a video, animations, pipes and cameras."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from caffe_compat.media.images import read_image
from caffe_compat.media.video import Video

BEEP = 1.2, 1.4


@pytest.fixture
def detect(cli, green, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: cli("detect", "--model", green, *arguments)


def record(path, video_codec="libx264", sound_codec="aac", rate=44100):
    """Two seconds at ten frames each. Frame n has the grey level 10 n, and there is one beep."""
    with av.open(path, "w") as container:
        video = container.add_stream(video_codec, rate=10, width=64, height=48)
        sound = sound_codec and container.add_stream(sound_codec, rate=rate, layout="mono")
        for number in range(20):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 10 * number, np.uint8))))
        container.mux(video.encode(None))
        if sound:
            times = np.arange(2 * rate) / rate
            wave = np.sin(2 * np.pi * 440 * times) * 16000 * (times >= BEEP[0]) * (times < BEEP[1])
            frame = av.AudioFrame.from_ndarray(wave[None].astype(np.int16), layout="mono")
            frame.rate, frame.pts = rate, 0
            container.mux([*sound.encode(frame), *sound.encode(None)])
    return path


def beep_and_end(path):
    with av.open(path) as container:
        frames = list(container.decode(audio=0))
        start = float(container.streams.video[0].start_time * container.streams.video[0].time_base)
    times = np.concatenate([frame.time - start + np.arange(frame.samples) / frame.rate for frame in frames])
    loud = times[np.concatenate([np.abs(frame.to_ndarray()[0]) > 0.15 for frame in frames])]
    return loud[0], loud[-1], times[-1]


def levels(pictures):
    return [round(picture.mean() / 10) for picture in pictures]


@pytest.mark.parametrize(
    ("source", "codecs", "target"),
    [
        ("in.mp4", (), "out.mp4"),
        ("in.mp4", (), "out.webm"),
        ("in.mkv", ("libx264", "flac", 8000), "out.mov"),
        ("in.ts", ("libx264", "mp2"), "out.mkv"),
    ],
)
@pytest.mark.parametrize(("options", "start", "end"), [((), 0, 2), (("--start", "0:00.7", "--end", "1.6"), 0.7, 1.6)])
def test_sound_stays_in_step(detect, source, codecs, target, options, start, end):
    assert detect(record(source, *codecs), "-o", target, *options).status == 0
    assert beep_and_end(target) == pytest.approx(np.array([*BEEP, end]) - start, abs=0.04)
    assert levels(frame.image for frame in Video(target)) == list(range(round(10 * start), round(10 * end)))


def test_a_muted_or_silent_video_has_no_sound(detect):
    for source, options in ((record("loud.mp4"), ["--mute"]), (record("silent.mp4", sound_codec=None), [])):
        assert detect(source, "-o", "out.mp4", *options).status == 0
        with av.open("out.mp4") as container:
            assert not container.streams.audio


def test_a_part_keeps_its_frames_numbers(detect):
    assert detect(record("in.mp4"), "-o", "maps", "--start", "1.75").status == 0
    assert {path.name: levels([read_image(path)]) for path in Path("maps").iterdir()} == {
        "in_000018.png": [18],
        "in_000019.png": [19],
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.mp4 --start 5", "no frame between"),
        ("in.mp4 --start 1 --end 1", "must be later"),
        ("in.mp4 --end soon", "takes seconds"),
        ("in.mp4 --start -1", "takes seconds"),
        ("in.png --start 1", "not for pictures"),
        ("in.png --side-by-side --format npy", "picture or video format"),
        ("camera:front", "camera:NUMBER"),
        ("camera:lavfi:no_such_source", "cannot read"),
    ],
)
def test_mistakes_are_named(detect, save, noise, arguments, message):
    record("in.mp4"), save(Path("in.png"), noise())
    done = detect(*arguments.split(), "-o", "out")
    assert (done.status, message in done.err) == (1, True), done.err


def test_side_by_side(detect, save, noise):
    assert detect(save(Path("in.png"), noise()), "-o", "out.png", "--side-by-side").status == 0
    np.testing.assert_array_equal(read_image("out.png"), np.hstack([noise(), noise()[..., [1, 1, 1]]]))


def test_an_animated_gif_is_a_video(detect):
    first, *others = (Image.new("RGB", (32, 24), (level,) * 3) for level in (10, 100, 200))
    first.save("in.gif", save_all=True, append_images=others, duration=[100, 300, 100])
    assert detect("in.gif", "-o", "out.mp4").status == detect("in.gif", "-o", "first.png").status == 0
    frames = list(Video("out.mp4"))
    assert levels(frame.image for frame in frames) == [1, 10, 20]
    assert [float(frame.time) for frame in frames] == [0, 0.1, 0.4]
    assert levels([read_image("first.png")]) == [1]


@pytest.mark.parametrize("name", ["pipe", "pipe.mkv"])
def test_results_come_while_a_pipe_is_open(detect, name):
    content, early = record(Path("in.y4m"), "rawvideo", None).read_bytes(), []
    os.mkfifo(name)

    def feed():
        with Path(name).open("wb", buffering=0) as pipe:
            pipe.write(content[:-100])
            deadline = time.monotonic() + 60
            while not Path("maps/pipe_000010.png").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            early.append(Path("maps/pipe_000010.png").exists())
            pipe.write(content[-100:])

    threading.Thread(target=feed, daemon=True).start()
    assert detect(name, "-o", "maps").status == 0
    assert early == [True]
    assert levels(map(read_image, sorted(Path("maps").iterdir()))) == list(range(20))


def test_a_pipe_in_a_folder_is_passed_over(detect, save, noise):
    save(Path("in/a.png"), noise())
    os.mkfifo("in/b.png")
    assert detect("in", "-o", "out").status == 0
    assert [path.name for path in Path("out").iterdir()] == ["a.png"]


def test_a_camera_runs_to_the_end_that_is_given(detect):
    assert detect("camera:lavfi:color=0x00c800:size=32x24:rate=10", "-o", "maps", "--end", "0.3").status == 0
    assert sorted(path.name for path in Path("maps").iterdir()) == [f"camera_00000{number}.png" for number in range(3)]
    assert levels([read_image("maps/camera_000002.png")]) == [20]


@pytest.mark.slow
def test_standard_input(green, tmp_path):
    command = [sys.executable, "-m", "caffe_compat", "detect", "-", "--model", green, "-o", tmp_path / "out.mp4"]
    subprocess.run(command, input=record(tmp_path / "in.mkv").read_bytes(), check=True)
    assert levels(frame.image for frame in Video(tmp_path / "out.mp4")) == list(range(20))


def test_ctrl_c_keeps_a_recording(detect, monkeypatch):
    def until_interrupted(video, whole=Video.__iter__):
        for number, frame in enumerate(whole(video)):
            if number == 100:
                raise KeyboardInterrupt
            yield frame

    with monkeypatch.context() as patch:
        patch.setattr(Video, "__iter__", until_interrupted)
        assert detect("camera:lavfi:testsrc=size=32x24", "-o", "out.mp4").status == 0
    assert 80 <= len(list(Video("out.mp4"))) <= 100
