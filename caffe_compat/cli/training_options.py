"""Options that `train`, `test` and `time` share."""

from dataclasses import dataclass
from typing import Annotated

import typer

from caffe_compat.cli import options
from caffe_compat.cli.gflags import PLACES
from caffe_compat.errors import CaffeCompatError

Iterations = Annotated[int, typer.Option("--iterations", "-iterations", min=1, help="How many batches.")]


def place(option: str, paths: list[str] | None) -> str | tuple[str, str]:
    """One path, or a folder of pictures and their labels."""
    source, *labels = dict.fromkeys(paths or [""])
    if len(labels) > 1:
        raise CaffeCompatError(f"{option} takes one path, or a folder of pictures and their labels")
    return (source, labels[0]) if labels else source


@dataclass
class FeedOptions:
    """What the data layers read, and where the network runs."""

    data: Annotated[
        list[str] | None,
        typer.Option(
            metavar=PLACES, help="Where the data layers read: a data set, a list, a database, or pictures and labels."
        ),
    ] = None
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", help="Change a setting: base_lr=0.01, or a layer's: data.scene_data_param.batch_size=8."),
    ] = None
    device: options.Device = None
    gpu: Annotated[str | None, typer.Option("--gpu", "-gpu", help="Caffe's way to say --device cuda:N.")] = None

    @property
    def place(self) -> str | tuple[str, str]:
        return place("--data", self.data)

    def __post_init__(self) -> None:
        if self.gpu is None:
            return
        if self.device is not None:
            raise CaffeCompatError("give --device or -gpu, not both")
        if "," in self.gpu or self.gpu == "all":
            raise CaffeCompatError(
                "for several GPUs, choose them with CUDA_VISIBLE_DEVICES and start one process for each: "
                "torchrun --standalone --nproc-per-node gpu -m caffe_compat train ..."
            )
        self.device = f"cuda:{self.gpu}"
