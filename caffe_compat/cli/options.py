"""Options that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from caffe_compat.files import output_file

if TYPE_CHECKING:
    from caffe_compat.models import ModelSource

Model = Annotated[
    str, typer.Option("--model", "-model", help="A built-in name (see `models`), a .prototxt or an .onnx file.")
]
Weights = Annotated[
    Path | None,
    typer.Option(
        "--weights", "-weights", help="A .caffemodel, .caffemodel.h5, .safetensors or .pt file, or a built-in name."
    ),
]
Dialect = Annotated[
    str | None, typer.Option("--dialect", help="The fork that the prototxt was written for: bvlc, hed, segnet or rcf.")
]
Device = Annotated[str | None, typer.Option("--device", help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Precision = Annotated[
    Literal["exact", "fast"],
    typer.Option("--precision", help="exact agrees with Caffe within 1e-4; fast may use int8, bf16 or fp16."),
]
Plugins = Annotated[list[Path] | None, typer.Option("--plugin", help="A Python file with layers of your own.")]
Phase = Annotated[
    Literal["train", "test"], typer.Option("--phase", "-phase", case_sensitive=False, help="Whose layers take part.")
]
Shapes = Annotated[
    list[str] | None,
    typer.Option("--shape", metavar="SHAPE", help="HxW for every input, or [INPUT=]NxCxHxW for one. May be repeated."),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Also replace files that are not known as earlier outputs.")
]


def file_option(*names: str, help: str) -> Any:
    """An option that names one file to write."""
    return typer.Option(*names, parser=output_file, metavar="FILE", help=help, show_default=False)


@dataclass
class NetOptions:
    """How a prototxt is read. The fields here and in the subclasses are keywords of `ModelSource.find`."""

    dialect: Dialect = None
    stages: Annotated[
        list[str] | None, typer.Option("--stage", "-stage", help="Switch on a stage of the prototxt.")
    ] = None
    level: Annotated[int | None, typer.Option("--level", "-level", help="The level that the prototxt's rules see.")] = (
        None
    )
    plugins: Plugins = None

    def source(self, model: str, weights: Path | None) -> ModelSource:
        from caffe_compat.models import ModelSource

        return ModelSource.find(model, weights, **vars(self))


@dataclass
class FitOptions(NetOptions):
    """For commands that fit weights to the network."""

    partial: Annotated[bool, typer.Option("--partial", help="Accept weights that cover only part of the network.")] = (
        False
    )


@dataclass
class ModelOptions(FitOptions):
    """For commands that cannot do without weights."""

    random_weights: Annotated[bool, typer.Option("--random-weights", help="Run with seeded random weights.")] = False
