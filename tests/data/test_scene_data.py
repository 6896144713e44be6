import numpy as np
import pytest
from google.protobuf import text_format

from caffe_compat import CaffeCompatError
from caffe_compat.data import scene_source
from caffe_compat.data.loader import Stream
from caffe_compat.data.scene_data import SceneSamples
from caffe_compat.media.flow_files import write_flow
from caffe_compat.media.images import write_image
from caffe_compat.schema.messages import pb

LOSS = 'layer { name: "loss" type: "SigmoidCrossEntropyLoss" bottom: ["x", "label"] %s }'


@pytest.fixture
def folder(tmp_path):
    """Four videos. The right half of each moves by 3 pixels; three annotators mark column 15, and one column 5."""
    rng, rows = np.random.default_rng(0), ["image next_image flow classes" + " object_boundaries" * 3]
    flow = np.zeros((24, 32, 2), np.float32)
    flow[:, 16:, 0], flow[0, 0] = 3, np.nan
    write_flow(tmp_path / "true.flo", flow)
    write_image(tmp_path / "classes.png", np.uint8(flow[..., 0] > 0) * 7)
    for name, columns, value in (("a", [15], 255), ("b", [15], 1), ("c", [5, 15], 255)):
        write_image(tmp_path / f"{name}.png", np.tile(np.isin(range(32), columns) * np.uint8(value), (24, 1)))
    for video in range(4):
        for number in (1, 2):
            write_image(tmp_path / f"v{video}/{number}.png", rng.integers(0, 256, (24, 32, 3), np.uint8))
        rows.append(f"v{video}/1.png v{video}/2.png true.flo classes.png a.png b.png c.png")
    (tmp_path / "scenes.txt").write_text("\n".join(rows))
    return tmp_path


def samples(folder, settings, roles=("IMAGE",), layer="", after="", phase="TRAIN"):
    inputs = " ".join(f'input {{ name: "{role}" role: {role} }}' for role in roles)
    tops = " ".join(f'top: "{top}"' for top in (*roles, "label"))
    text = f"""state {{ phase: {phase} }} model_info {{ {inputs} }}
        layer {{ type: "SceneData" {tops} scene_data_param {{ source: "{folder}" {settings} }} {layer} }} {after}"""
    net = text_format.Parse(text, pb.NetParameter())
    return SceneSamples(net.layer[0], net)


def first(*arguments, **options):
    return samples(*arguments, **options).sample(0, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", {5: 1, 15: 1}),
        ("consensus: 0", {5: 1 / 3, 15: 1}),
        ("consensus: 0.5", {5: 255, 15: 1}),
        ("consensus: 1 ignore_band: 1 ignore_label: -1", {5: -1, 14: -1, 15: 1, 16: -1}),
        ("consensus: 1 spread: 0.7", {5: 255, 14: np.exp(-0.5 / 0.49), 15: 1, 16: np.exp(-0.5 / 0.49)}),
        ("spread_each: true spread: 0.7", {4: 0.12, 5: 1 / 3, 6: 0.12, 14: 0.36, 15: 1, 16: 0.36}),
    ],
)
def test_annotators_are_combined(folder, settings, expected):
    _, label = first(folder, f"label: OBJECT_BOUNDARIES {settings}")
    np.testing.assert_allclose(label[0, 10], [expected.get(column, 0) for column in range(32)], atol=0.003)


def test_one_annotator_at_a_time(folder):
    data = samples(folder, "label: OBJECT_BOUNDARIES one_annotator: true")
    assert {data.sample(0, np.random.default_rng(seed))[1].sum() for seed in range(20)} == {24, 48}


def test_motion_boundaries_follow_from_true_flow_and_skip_the_unknown(folder):
    flow, label = first(folder, 'label: MOTION_BOUNDARIES flow: "true"', ["FLOW"])
    assert flow[:, 0, 0].tolist() == [0, 0] and flow[:, 5, 20].tolist() == [3, 0]
    assert label[0, 0, 0] == 255
    assert np.flatnonzero(label[0, 10]).tolist() in ([15], [16])
    assert np.isnan(first(folder, "label: FLOW")[1][:, 0, 0]).all()


def test_one_draw_moves_flow_and_classes_together(folder):
    augment = "augment_param { flip: true crop_size: 20 }"
    data, directions = samples(folder, 'label: CLASSES flow: "true"', ["FLOW"], augment), set()
    for seed in range(12):
        flow, classes = data.sample(1, np.random.default_rng(seed))
        assert np.array_equal(np.abs(flow[0]) * 7, classes[0] * 3)
        directions.add((flow[0, 9, 0], flow[0, 9, -1]))
    assert directions == {(0, 3), (-3, 0)}


def test_estimated_flow_is_cached_until_a_frame_changes(folder, monkeypatch):
    calls = []
    monkeypatch.setattr(scene_source, "dis_flow", lambda *_: calls.append(1) or np.full((24, 32, 2), len(calls), "f4"))
    assert [first(folder, "label: CLASSES", ["FLOW"])[0].max() for _ in range(2)] == [1, 1]
    write_image(folder / "v0/2.png", np.zeros((24, 32, 3), np.uint8))
    assert first(folder, "label: CLASSES", ["FLOW"])[0].max() == 2


def test_flow_and_maps_from_folders(folder):
    write_flow(folder / "other/v0/1.flo", np.full((24, 32, 2), 2.5, np.float32))
    for number in (1, 2):
        write_image(folder / f"other/v0/{number}.png", np.full((24, 32), 51 * number, np.uint8))
    settings = f'label: MAPS flow: "{folder}/other" map_folder: "{folder}/other"'
    flow, edges, label = first(folder, settings, ["FLOW", "THREE_EDGES"])
    np.testing.assert_allclose([*flow[:, 3, 3], *edges[:, 3, 3], label[0, 3, 3]], [2.5, 2.5, 0.4, 0.2, 0.4, 0.2])
    with pytest.raises(CaffeCompatError, match=r"there is no v1/1\.flo"):
        samples(folder, settings, ["FLOW"]).check()


def test_a_mixture_keeps_its_weights_and_can_stand_still(folder):
    mix = 'mix { skip: "v0/*" weight: 3 } mix { only: "v0/*" still: true }'
    data = samples(folder, f"label: MOTION_BOUNDARIES {mix}", ["IMAGE", "NEXT_IMAGE", "MOTION_CUES"])
    assert [data.describe(index) for index in range(len(data))] == [str(folder / f"v{n}/1.png") for n in (1, 2, 3, 0)]
    image, next_image, cues, label = data.sample(3, np.random.default_rng(0))
    assert np.array_equal(image, next_image) and not label.any() and not cues[:13].any()
    data.check()


def test_held_out_videos_are_tested_and_never_trained_on(folder):
    train, test = (samples(folder, "label: CLASSES hold_out: 0.25", phase=phase) for phase in ("TRAIN", "TEST"))
    assert (len(train), len(test), train.shuffle, test.shuffle) == (3, 1, True, False)
    assert test.describe(0) not in map(train.describe, range(3))


def test_the_loss_decides_the_mark_of_ignored_pixels(folder):
    settings = "label: OBJECT_BOUNDARIES consensus: 0.5"
    assert first(folder, settings, after=LOSS % "loss_param { ignore_label: 9 }")[1].max() == 9
    with pytest.raises(CaffeCompatError, match="give 'loss' a loss_param"):
        first(folder, settings, after=LOSS % "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("", "one `label` for each top"),
        ("label: MAPS", "needs a map_folder"),
        ('label: CLASSES flow: "dsi"', "Did you mean 'dis'"),
        ('label: CLASSES mix { skip: "w*" }', "matches no scene"),
        ("label: CLASSES mix { weight: 0 }", "above 0"),
        ("label: CLASSES spread: 1e9", "from 0 to 16"),
        ("label: MOTION_BOUNDARIES flow_level: 50", "no boundary pixel"),
    ],
)
def test_refusals(folder, settings, message):
    with pytest.raises(CaffeCompatError, match=message):
        samples(folder, settings, ["FLOW"]).check()


def test_sizes_that_differ_name_both_files(folder):
    write_image(folder / "classes.png", np.zeros((5, 6), np.uint8))
    with pytest.raises(CaffeCompatError, match=r"classes.png is 6x5, but .*1.png is 32x24"):
        first(folder, "label: CLASSES")
    with pytest.raises(CaffeCompatError, match=r"classes.png is 6x5"):
        samples(folder, "label: OBJECT_BOUNDARIES").check()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        *[(name, "MOTION_BOUNDARIES") for name in ("MPI-Sintel", "Middlebury", "FlyingChairs", "DAVIS", "SceneFlow")],
        *[(name, "OBJECT_BOUNDARIES") for name in ("BSDS500", "SceneFlow", "CamVid")],
    ],
)
def test_published_sets_give_thin_boundaries(shared, name, label):
    image, boundaries = first(shared / "data" / name, f"label: {label}")
    assert image.shape[1:] == boundaries.shape[1:]
    assert 0.0001 < (boundaries == 1).mean() < 0.15


def test_crop_sizes_leave_every_remainder(folder):
    def batches(settings):
        source = samples(folder, f"label: OBJECT_BOUNDARIES {settings}", layer="augment_param { crop_size: 40 }")
        return [Stream(source, "", (0,)).batch(number) for number in range(32)]

    whole, varied = batches("batch_size: 2"), batches("batch_size: 2 crop_sizes: 32")
    heights, widths = zip(*(batch["IMAGE"].shape[2:] for batch in varied), strict=True)
    assert sorted(heights) == sorted(widths) == list(range(9, 41))
    for before, after, height, width in zip(whole, varied, heights, widths, strict=True):
        for top in ("IMAGE", "label"):
            assert np.array_equal(after[top], before[top][..., :height, :width])
    assert len({batch["label"].shape for batch in batches("crop_sizes: 4")}) == 4
