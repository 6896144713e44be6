"""`caffe-compat export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.cli import frame_options as frames
from caffe_compat.cli import options
from caffe_compat.terminal import plain


def command(
    *,
    output: Annotated[
        Path, options.file_option("--output", "-o", help=".onnx, .prototxt, .caffemodel, .h5, .safetensors or .pt")
    ],
    model: Annotated[
        str | None,
        typer.Option(
            "--model", "-model", help="A built-in name or a .prototxt. Default: edges; none to convert --weights."
        ),
    ] = None,
    weights: options.Weights = None,
    shapes: options.Shapes = None,
    blobs: Annotated[
        list[str] | None, typer.Option("--blob", help="An output of the ONNX file or prototxt. May be repeated.")
    ] = None,
    opset: Annotated[int | None, typer.Option("--opset", help="The ONNX operator set.")] = None,
    dtype: Annotated[Literal["fp32", "fp16"], typer.Option("--dtype", help="The ONNX file's arithmetic.")] = "fp32",
    precision: options.Precision = "exact",
    preprocess: Annotated[
        bool, typer.Option("--preprocess", help="Build the preprocessing in: uint8 RGB in, probabilities out.")
    ] = False,
    colours: frames.ColourOptions,
    layout: Annotated[
        Literal["caffe", "torchvision", "pytorch-hed"],
        typer.Option("--layout", help="Whose names the keys of a .safetensors or .pt file have."),
    ] = "caffe",
    widen: Annotated[
        bool, typer.Option("--widen", help="Fit a first convolution to another number of input channels.")
    ] = False,
    widen_from: Annotated[
        Path | None,
        typer.Option("--widen-from", help="As --widen, with the added channels' filters from these weights."),
    ] = None,
    phase: options.Phase = "test",
    loading: options.ModelOptions,
) -> None:
    """Write a network or its weights in the format that the suffix of OUTPUT names.

    An ONNX file is checked against the network before it is kept; --shape fixes its inputs' sizes. A prototxt is plain
    BVLC text. After an edit, --partial carries over the weights that still fit and fills the rest.

    In a prototxt, crops get explicit offsets, a data layer becomes an Input, model_info becomes a comment, and repeated
    names are numbered. Losses and accuracies are dropped, except with --phase train. MaxSelection, and ResNet's pooling
    with `round_mode: FLOOR`, are spelt out in stock layers; other floor poolings keep the field with a warning, as
    Caffe 1.0 and OpenCV 4 lack it. Anything else that BVLC lacks is an error, unless --blob leaves it out.

    In an ONNX file, the operator set is 13 or later, by default 18, which a traced layer may need. With --dtype fp16,
    inputs, outputs, indices, boxes, sums and traced layers stay fp32. --precision fast gives calibrated int8 in QDQ
    form if that is near enough, and else fp32. An output that has an input's name gets the suffix _out.

    OUTPUT is replaced if it exists, unless it is one of the inputs.
    """
    from caffe_compat import exporting

    kind = exporting.kind_of_output(
        output,
        onnx={"opset": opset is not None, "dtype": dtype != "fp32", "precision": precision != "exact"}
        | {"preprocess": preprocess, **vars(colours)},
        graphs={"blob": blobs},
        weights={"layout": layout != "caffe"},
        weighted={"widen": widen, "widen_from": widen_from, "random_weights": loading.random_weights},
    )
    if kind == "weights" and weights and not model:
        edits = (shapes, widen, widen_from, phase != "test", *vars(loading).values())
        print(plain(exporting.convert_weights(weights, output, layout, needs_model=any(edits))))
        return
    source = loading.source(model or "edges", weights)
    if kind == "prototxt":
        print(plain(exporting.export_prototxt(source, output, phase, shapes or (), blobs or ())))
        return
    net, stored, fixed = exporting.net_to_export(source, output, phase, shapes or (), widen_from or widen)
    if kind == "weights":
        print(plain(exporting.export_weights(net, stored, output, layout)))
        return

    from caffe_compat.converters.onnx.export import export_onnx
    from caffe_compat.converters.weights.adapting import model_info
    from caffe_compat.inference.network import calibration

    overrides, info = colours.preprocessing(), model_info(net)
    overrides.apply(info)
    report = export_onnx(
        net,
        output,
        blobs or None,
        fixed=fixed,
        opset=opset,
        dtype=dtype,
        model_info=info,
        preprocess=preprocess,
        precision=precision,
        calibration=calibration(source, overrides) if precision == "fast" else None,
    )
    print(plain(str(report)))
