"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Literal

import typer

Model = Annotated[
    str, typer.Option("--model", "-model", help="A built-in name (see `models`), a .prototxt or an .onnx file.")
]
Weights = Annotated[
    Path | None, typer.Option("--weights", "-weights", help="A .caffemodel, .caffemodel.h5, .safetensors or .pt file.")
]
Dialect = Annotated[
    str | None, typer.Option("--dialect", help="The fork that the prototxt was written for: bvlc, hed, segnet or rcf.")
]
Stages = Annotated[list[str] | None, typer.Option("--stage", "-stage", help="Switch on a stage of the prototxt.")]
Level = Annotated[int | None, typer.Option("--level", "-level", help="The level that the prototxt's rules see.")]
Device = Annotated[str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Precision = Annotated[
    Literal["exact", "fast"],
    typer.Option("--precision", help="exact agrees with Caffe within 1e-4; fast may use int8, bf16 or fp16."),
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file with layers of your own.")]
Partial = Annotated[bool, typer.Option("--partial", help="Accept weights that cover only part of the network.")]
RandomWeights = Annotated[bool, typer.Option("--random-weights", help="Run with seeded random weights.")]
