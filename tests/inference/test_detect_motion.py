"""Motion models on frame folders and video, and the `flow` command."""

import subprocess
import sys
from fractions import Fraction

import cv2
import numpy as np
import pytest
from PIL import Image

from caffe_compat import CaffeCompatError, Detector, load
from caffe_compat.media.flow_files import read_flow, write_flow
from caffe_compat.media.video import Timing, Video, write_video

NAMES = ["frame1", "frame2", "frame10", "frame11"]
# Its "flow" is how much blue and green change.
CHANGE = """
input: "img0" input_shape { dim: [1, 3, 8, 8] } input: "img1" input_shape { dim: [1, 3, 8, 8] }
layer { name: "d" type: "Eltwise" bottom: "img0" bottom: "img1" top: "d" eltwise_param { coeff: [-1, 1] } }
layer { name: "s" type: "Slice" bottom: "d" top: "two" top: "rest" slice_param { slice_point: 2 } }
layer { name: "flow" type: "Power" bottom: "two" top: "flow" }
"""


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clip(tmp_path, scene):
    pytest.importorskip("av")
    with write_video(tmp_path / "clip.mp4", Timing(Fraction(10), Fraction(1, 1000))) as add:
        for index, time in enumerate((0, 100, 150, 400, 500)):
            add(scene(20 + 2 * index)[:63, :95], Fraction(time, 1000))
    return tmp_path / "clip.mp4"


def test_flowmb_is_the_scaled_gradient(scene):
    flow = np.random.default_rng(0).normal(size=(64, 96, 2)).astype(np.float32)
    gradient = np.sqrt(np.square(np.gradient(flow, axis=(0, 1))).sum((0, 3)))
    detector = Detector("flowmb")
    np.testing.assert_allclose(detector(scene(20), flow=flow), gradient / gradient.max(), atol=1e-6)
    assert not detector(scene(20), scene(20)).any()
    moving = detector(scene(20), scene(23))
    assert moving[14:18, 26:46].mean() > 10 * moving[:6].mean()
    with pytest.raises(CaffeCompatError, match="one picture is not enough"):
        detector(scene(20))


@pytest.mark.parametrize(("role", "speeds"), [("FLOW", [2, 2, 2, -2]), ("BACKWARD_FLOW", [2, -2, -2, -2])])
def test_a_folder_is_frames_in_natural_order_with_a_map_for_each(passing, frames, role, speeds):
    maps = Detector(passing(role, 2), channel=0).stream(frames)
    assert [round(np.median(each[24:40, 32:46])) for each in maps] == speeds


def test_a_bad_frame_costs_only_its_own_map(cli, frames, written, tmp_path):
    (frames / "frame5.png").write_bytes(b"")
    result = cli("detect", frames, "-o", "out", "--model", "flowmb")
    assert result.status == 1 and result.err.count("frame5.png") == 1
    assert written(tmp_path / "out") == sorted(f"{name}.png" for name in NAMES)


def test_one_picture_gets_a_clear_message_and_a_pair_one_map(cli, frames):
    result = cli("detect", frames / "frame1.png", "-o", "out", "--model", "flowmb")
    assert result.status == 1 and result.err.splitlines()[-1].endswith("two or more frames, or a video")
    pair = frames / "frame1.png", frames / "frame2.png"
    assert cli("detect", *pair, "-o", "one.npy", "--model", "flowmb").status == 0
    assert np.array_equal(np.load("one.npy"), Detector("flowmb")(*pair))


@pytest.mark.parametrize("names", [["frame1.flo", "frame2.flo", "frame10.flo"], ["p8.pfm", "p9.pfm", "p10.pfm"]])
def test_flow_files_are_matched_by_name_or_else_in_order(passing, frames, tmp_path, names):
    for index, name in enumerate(names):
        write_flow(tmp_path / "flows" / name, np.full((64, 96, 2), 7 + index, np.float32))
    detector = Detector(passing("FLOW", 2), channel=0, flow="flows")
    assert [round(each[32, 40]) for each in detector.stream(frames)] == [7, 8, 9, -2]
    (tmp_path / "flows" / names[1]).unlink()
    with pytest.raises(CaffeCompatError, match=r"flows has no frame[12]\."):
        list(Detector(passing("FLOW", 2), channel=0, flow="flows").stream(frames))


def test_the_flow_command_writes_what_detect_reads(cli, frames, written, tmp_path):
    assert cli("flow", frames, "-o", "flows", "--method", "dis-fine").status == 0
    assert written(tmp_path / "flows") == sorted(f"{name}.flo" for name in NAMES[:3])
    assert np.median(cv2.readOpticalFlow("flows/frame2.flo")[24:40, 30:46], (0, 1)) == pytest.approx([2, 0], abs=0.1)
    for source in ("flows", "dis-fine"):
        assert cli("detect", frames, "-o", f"from {source}", "--model", "flowmb", "--flow", source).status == 0
    assert np.array_equal(Image.open("from flows/frame2.png"), Image.open("from dis-fine/frame2.png"))


def test_flow_as_colour_and_for_kitti(cli, frames):
    pair = frames / "frame1.png", frames / "frame2.png"
    assert cli("flow", *pair, "-o", "color.png", "--max-flow", 4).status == 0
    np.testing.assert_allclose(np.array(Image.open("color.png"))[32, 36, :2], [255, 127], atol=10)
    assert cli("flow", *pair, "-o", "kitti.png", "--kitti").status == cli("flow", *pair, "-o", "a.flo").status == 0
    np.testing.assert_allclose(read_flow("kitti.png"), read_flow("a.flo"), atol=1 / 128)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model dis-fin", "Did you mean 'dis-fine'"),
        ("--weights w", "takes no weights"),
        ("--device cuda", "CPU only"),
        ("--overlay", "colour pictures"),
        ("--model flowmb", "takes two pictures"),
    ],
)
def test_flow_refuses_what_it_cannot_honour(cli, frames, options, message):
    result = cli("flow", frames, "-o", "out", *options.split())
    assert result.status == 1 and message in result.err


def test_a_network_as_the_flow_source(cli, prototxt, passing, frames, scene):
    expected = (scene(22).astype(np.float32) - scene(20))[..., :0:-1]
    assert cli("flow", frames, "-o", "out", "--model", prototxt(CHANGE)).status == 0
    assert np.array_equal(read_flow("out/frame1.flo"), expected)
    detector = Detector(passing("FLOW", 2), channel=1, flow=prototxt(CHANGE))
    assert np.array_equal(detector(scene(20), scene(22)), expected[..., 1])


def test_video_keeps_its_odd_size_and_every_frames_time(cli, clip):
    assert cli("detect", clip, "-o", "out.mp4", "--model", "flowmb", "--overlay").status == 0
    before, after = list(Video(clip)), list(Video("out.mp4"))
    assert [(frame.time, frame.image.shape) for frame in after] == [(frame.time, (63, 95, 3)) for frame in before]
    assert np.abs(after[2].image[:6].astype(int) - before[2].image[:6]).mean() < 8


def test_video_to_frames_and_frames_to_video(cli, clip, frames, green, written, tmp_path):
    assert cli("detect", clip, "-o", "out", "--model", "flowmb", "--format", "npy").status == 0
    assert written(tmp_path / "out") == [f"clip_00000{index}.npy" for index in range(5)]
    assert np.array_equal(np.load("out/clip_000004.npy"), list(Detector("flowmb").stream(clip))[4])
    assert cli("detect", clip, frames, "-o", "videos", "--format", "mkv", "--fps", 5, "--model", green).status == 0
    assert written(tmp_path / "videos") == ["clip.mkv", "frames.mkv"]
    assert [frame.time for frame in Video("videos/frames.mkv")] == [Fraction(index, 5) for index in range(4)]


def test_a_videos_frames_neither_overwrite_nor_share_with_pictures(cli, clip, green, scene, save, written, tmp_path):
    save(tmp_path / "clip_000001.jpg", scene(0))
    assert cli("detect", clip, "clip_000001.jpg", "-o", "out", "--model", green).status == 0
    assert len(written(tmp_path / "out")) == 6
    assert cli("flow", clip, "-o", "flows", "--kitti").status == 0
    assert "overwrite" in cli("detect", clip, "-o", "flows", "--model", "flowmb", "--flow", "flows").err
    assert "overwrite" in cli("detect", clip, "-o", ".", "--format", "mp4", "--model", green).err


def test_one_bad_video_does_not_stop_the_others(cli, clip, green, written, tmp_path):
    (tmp_path / "bad.mp4").write_bytes(clip.read_bytes()[:900])
    result = cli("detect", "*.mp4", "-o", "out", "--format", "mp4", "--model", green)
    assert result.status == 1 and "bad.mp4" in result.err and written(tmp_path / "out") == ["clip.mp4"]


@pytest.mark.slow
def test_memory_after_2000_frames_is_that_after_100(scene):
    pytest.importorskip("av")
    pictures = [cv2.resize(scene(x), (320, 240)) for x in range(50)]
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    peaks = {}
    for count in (2, 100, 2000):  # the first fills the cache
        with write_video("in.mp4") as add:
            for index in range(count):
                add(pictures[index % 50])
        detect = ["-m", "caffe_compat", "detect", "in.mp4", "-o", "out.mp4", "--model", "flowmb", "--overlay"]
        peaks[count] = int(subprocess.check_output([sys.executable, "-c", measure, sys.executable, *detect]))
    assert peaks[2000] < 1.1 * peaks[100]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_raft_gets_the_input_that_torchvision_prescribes(cli, noise, save, tmp_path, device):
    import torch

    models = pytest.importorskip("torchvision.models.optical_flow")
    torch.manual_seed(0)
    model = models.raft_small().eval()
    torch.save(model.state_dict(), "raft.pth")
    options = ["--model", "raft-small", "--weights", "raft.pth", "--device", device]
    for size in ((21, 133), (128, 136)):
        pair = [save(tmp_path / f"{seed}.png", noise(seed, *size)) for seed in range(2)]
        assert cli("flow", *pair, "-o", "out.flo", *options).status == 0
        assert read_flow("out.flo").shape == (*size, 2)
    first, second = models.Raft_Small_Weights.C_T_V2.transforms()(*map(Image.open, pair))
    expected = model(first[None], second[None])[-1][0].permute(1, 2, 0).detach().numpy()
    np.testing.assert_allclose(read_flow("out.flo"), expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.slow
def test_a_flownet_template_as_it_is_gives_flow_and_feeds_detect(cli, shared, frames, scene):
    import torch

    template = shared / "caffe/wild/cdancette+flownet-tools/models/FlowNet2-S/FlowNet2-S_deploy.prototxt.template"
    assert cli("export", "-o", "seeded.caffemodel", "--model", template, "--random-weights").status == 0
    pair = [torch.from_numpy(scene(x)[..., ::-1].transpose(2, 0, 1)[None].astype(np.float32)) for x in (20, 22)]
    with torch.no_grad():
        expected = load(template, "seeded.caffemodel")(img0=pair[0], img1=pair[1])["predict_flow_final"]
    assert cli("flow", frames, "-o", "flows", "--model", template, "--weights", "seeded.caffemodel").status == 0
    flow = read_flow("flows/frame1.flo")
    assert flow.any()
    np.testing.assert_allclose(flow, expected[0].permute(1, 2, 0), atol=1e-4)
    moving = Detector("flowmb", flow=template, flow_weights="seeded.caffemodel")(scene(20), scene(22))
    np.testing.assert_allclose(moving, Detector("flowmb")(scene(20), flow=flow), atol=1e-5)
