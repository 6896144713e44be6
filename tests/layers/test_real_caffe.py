"""Corners that the golden cases lack, and random networks, beside real BVLC Caffe 1.0, forward and backward."""

import pytest
import torch

from tests.layers.golden_cases import assert_close
from tests.layers.peers import run_jobs, write_job
from tests.layers.random_nets import FILLER, random_net
from tests.layers.small_nets import build, inputs_text, layer, noise, noises

pytestmark = pytest.mark.slow

X = {"x": (2, 4, 7, 5)}
WEIGHTS = f"weight_filler {FILLER} bias_filler {FILLER}"


def one(kind, settings="", tops="y", **shapes):
    shapes = shapes or X
    return layer(kind, " ".join(shapes), tops, settings), shapes


def convolution(kind, settings, **shapes):
    return one(kind, f"convolution_param {{ num_output: 4 {WEIGHTS} {settings} }}", **shapes)


CORNERS = {
    "conv_no_spatial_axes": convolution("Convolution", "kernel_size: 1 axis: -1"),
    "conv_4d": convolution("Convolution", "kernel_size: [2, 1, 3, 2] stride: 2 pad: 1 group: 2", x=(2, 2, 3, 4, 5, 3)),
    "conv_axis0": convolution("Convolution", "kernel_size: 2 axis: 0", x=(3, 5, 6)),
    "conv_pad_h_only": convolution("Convolution", "kernel_size: 3 pad_h: 2"),
    "deconv_4d": convolution(
        "Deconvolution", "kernel_size: [2, 3, 3, 4] stride: 2 pad: 1 group: 2", x=(1, 4, 3, 2, 2, 3)
    ),
    "deconv_1d": convolution("Deconvolution", "kernel_size: 2 stride: 3 dilation: 2", x=(2, 3, 5)),
    "im2col_3d": one("Im2col", "convolution_param { kernel_size: 2 stride: 2 pad: 1 }", x=(1, 2, 3, 4, 5)),
    "pool_pad_on_one_axis": one("Pooling", "pooling_param { kernel_h: 1 kernel_w: 3 stride: 4 pad_h: 0 pad_w: 1 }"),
    "pool_mask_wide_pad": one("Pooling", "pooling_param { kernel_size: 3 stride: 2 pad: 2 }", "y mask"),
    "pool_global_mask": one("Pooling", "pooling_param { global_pooling: true }", "y mask"),
    "pool_ave_wide_pad": one("Pooling", "pooling_param { pool: AVE kernel_size: 4 stride: 3 pad: 3 }"),
    "pool_ave_one_pixel": one("Pooling", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }", x=(1, 2, 1, 2)),
    "lrn_wider_than_channels": one("LRN", "lrn_param { local_size: 9 alpha: 2 }"),
    "lrn_within_wider_than_map": one("LRN", "lrn_param { local_size: 9 norm_region: WITHIN_CHANNEL }"),
    "mvn_2d": one("MVN", "mvn_param { across_channels: true }", x=(3, 6)),
    "batchnorm_one_value": one("BatchNorm", "batch_norm_param { use_global_stats: false }", x=(1, 3)),
    "batchnorm_5d": one("BatchNorm", "batch_norm_param { use_global_stats: false }", x=(2, 3, 2, 3, 2)),
    "scale_last_axes": one("Scale", f"scale_param {{ axis: -2 num_axes: -1 bias_term: true filler {FILLER} }}"),
    "scale_by_batch": one("Scale", "scale_param { axis: 0 }", x=X["x"], by=(2, 4)),
    "exp_base_one": one("Exp", "exp_param { base: 1 }"),
    "power_zero": one("Power", "power_param { power: 0 scale: 3 }"),
    "power_scale_zero": one("Power", "power_param { power: 2 scale: 0 shift: 3 }"),
    "reshape_inserts": one("Reshape", "reshape_param { shape { dim: [1, 1] } axis: -1 num_axes: 0 }"),
    "reshape_to_scalar": one("Reshape", "reshape_param { shape { } }", x=(1, 1)),
    "flatten_one_axis": one("Flatten", "flatten_param { axis: 2 end_axis: 2 }"),
    "slice_one_top": one("Slice"),
    "concat_one_bottom": one("Concat"),
    "softmax_axis0": one("Softmax", "softmax_param { axis: 0 }"),
    "innerproduct_axis0": one("InnerProduct", f"inner_product_param {{ num_output: 3 axis: 0 {WEIGHTS} }}"),
    "reduction_last": one("Reduction", "reduction_param { axis: -1 operation: ASUM coeff: -2 }"),
    "spp_uneven": one("SPP", "spp_param { pyramid_height: 3 }", x=(1, 2, 10, 15)),
    "euclidean_other_shape": one("EuclideanLoss", x=X["x"], target=(2, 140)),
    "eltwise_max_three": one("Eltwise", "eltwise_param { operation: MAX }", a=(2, 3), b=(2, 3), c=(2, 3)),
    "forced_past_propagate_down": one("Eltwise", "propagate_down: [true, false]", a=(2, 3), b=(2, 3)),
    "forced_frozen_param": one(
        "InnerProduct", f"param {{ lr_mult: 0 }} inner_product_param {{ num_output: 2 {WEIGHTS} }}"
    ),
    "permissive_sharing": (
        layer("InnerProduct", "x", "a", f'param {{ name: "w" }} inner_product_param {{ num_output: 3 {WEIGHTS} }}')
        + layer(
            "InnerProduct", "a", "y", 'param { name: "w" share_mode: PERMISSIVE } inner_product_param { num_output: 4 }'
        ),
        {"x": (2, 4)},
    ),
    "v0_padding": (
        'layers { layer { name: "p" type: "padding" pad: 2 } bottom: "x" top: "p" }'
        'layers { layer { name: "y" type: "conv" num_output: 2 kernelsize: 3 stride: 2 } bottom: "p" top: "y" }',
        X,
    ),
    "rnn_from_zeros": one("RNN", f"recurrent_param {{ num_output: 2 {WEIGHTS} }}", x=(3, 2, 4), markers=(3, 2)),
}
CASES = CORNERS | {f"random_{seed}": None for seed in range(80)}


class Job:
    def __init__(self, name, folder):
        text, shapes = CASES[name] or (random_net(name, [(2, 4, 9, 11)]), {"x": (2, 4, 9, 11)})
        old = "".join(
            f'input: "{blob}" ' + "".join(f"input_dim: {n} " for n in shape) for blob, shape in shapes.items()
        )
        text = "force_backward: true\n" + (old if "layers {" in text else inputs_text(shapes)) + text
        self.text, self.net, self.inputs = text, build(text), noises(shapes)
        if "markers" in shapes:
            self.inputs["markers"] = (self.inputs["markers"] > 0).float()
        self.diffs = {blob: noise(*self.net.shapes[blob], seed=9) for blob in self.net.outputs}
        write_job(folder, text, self.net, self.inputs, self.diffs, backward=True)


@pytest.fixture(scope="module")
def results(caffe_python, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CASES}
    jobs = [Job(name, folder) for name, folder in folders.items()]
    found, complaints = run_jobs(caffe_python, "caffe", folders.values())
    return dict(zip(CASES, zip(jobs, found, strict=True), strict=True)), complaints


@pytest.mark.parametrize("name", CASES)
def test_matches_caffe(results, name):
    (job, recorded), complaints = results[0][name], results[1]
    assert recorded is not None, f"Caffe refused {job.text}: {complaints}"
    outputs = job.net({blob: value.requires_grad_() for blob, value in job.inputs.items()})
    total = sum((outputs[blob] * diff).sum() for blob, diff in job.diffs.items())
    if total.requires_grad:
        total.backward()
    found = {f"out/{blob}": value for blob, value in outputs.items()}
    found |= {f"in_diff/{blob}": value.grad for blob, value in job.inputs.items()}
    for param in job.net.params:
        found[f"param_diff/{param.layer.spec.name}/{param.index}"] = param.tensor.grad
    for key, value in found.items():
        assert_close(
            torch.zeros(recorded[key].shape) if value is None else value, recorded[key], f"{key} of {job.text}"
        )
