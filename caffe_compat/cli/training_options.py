"""Options that `train`, `test` and `time` share."""

from typing import Annotated

import typer

from caffe_compat.errors import CaffeCompatError

Gpu = Annotated[str | None, typer.Option("--gpu", "-gpu", help="Caffe's way to say --device cuda:N.")]
Iterations = Annotated[int, typer.Option("--iterations", "-iterations", min=1, help="How many batches.")]
Data = Annotated[
    str | None, typer.Option("--data", help="Where the data layers read: a data set's folder, a list or a database.")
]
Changes = Annotated[
    list[str] | None,
    typer.Option("--set", help="Change a setting: base_lr=0.01, or a layer's: data.scene_data_param.batch_size=8."),
]


def device_of(device: str | None, gpu: str | None) -> str | None:
    if gpu is None:
        return device
    if device is not None:
        raise CaffeCompatError("give --device or -gpu, not both")
    if "," in gpu or gpu == "all":
        raise CaffeCompatError(
            "for several GPUs, choose them with CUDA_VISIBLE_DEVICES and start one process for each: "
            "torchrun --standalone --nproc-per-node gpu -m caffe_compat train ..."
        )
    return f"cuda:{gpu}"
