"""`python -m caffe_compat.prototxt.edges.start FOLDER` writes the public weights and the drawings for the recipe."""

from pathlib import Path

import numpy as np
import typer
from safetensors.numpy import load_file

from caffe_compat.converters.formats import read_weights, write_weights
from caffe_compat.converters.stored import Blob, Weights
from caffe_compat.errors import import_extra
from caffe_compat.prototxt.edges.drawings import write_drawings
from caffe_compat.prototxt.edges.write import BLOCKS

TRUNK, TRANSFORMER = "timm/efficientnet_lite0.ra_in1k", "facebook/dinov2-small"


def transformer_weights(state: dict[str, Blob]) -> Weights:
    """DINOv2's state dict as the blobs of the layers in transformer.py."""

    def pair(*modules: str) -> list[Blob]:
        return [np.concatenate([state[f"{module}.{part}"] for module in modules]) for part in ("weight", "bias")]

    positions = state["embeddings.position_embeddings"]
    side = round((positions.shape[1] - 1) ** 0.5)
    blobs = {
        "patches": pair("embeddings.patch_embeddings.projection"),
        "tokens": [state["embeddings.cls_token"] + positions[:, :1], positions[0, 1:].T.reshape(1, -1, side, side)],
    }
    for index in range(BLOCKS):
        block = f"encoder.layer.{index}"
        blobs[f"block{index + 1}"] = [
            np.stack([state[f"{block}.layer_scale{number}.lambda1"] for number in (1, 2)]),
            *pair(f"{block}.norm1"),
            *pair(*(f"{block}.attention.attention.{part}" for part in ("query", "key", "value"))),
            *pair(f"{block}.attention.output.dense"),
            *(blob for module in ("norm2", "mlp.fc1", "mlp.fc2") for blob in pair(f"{block}.{module}")),
        ]
    return Weights(blobs)


def main(folder: Path, teacher: bool = False) -> None:
    download = import_extra("huggingface_hub", "recipes", "Fetching pretrained weights").hf_hub_download
    write_weights(folder / "trunk.safetensors", read_weights(download(TRUNK, "model.safetensors")))
    write_drawings(folder / "drawings")
    if teacher:
        state = load_file(download(TRANSFORMER, "model.safetensors"))
        write_weights(folder / "transformer.safetensors", transformer_weights(state))


if __name__ == "__main__":
    typer.run(main)
