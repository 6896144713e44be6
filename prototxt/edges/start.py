"""`python -m caffe_compat.prototxt.edges.start FOLDER` writes the public weights and the drawings for the recipe."""

from pathlib import Path

import typer

from caffe_compat.converters.weights.formats import read_weights, write_weights
from caffe_compat.errors import import_extra
from caffe_compat.prototxt.edges.drawings import write_drawings

TRUNK = "timm/efficientnet_lite0.ra_in1k"


def main(folder: Path) -> None:
    download = import_extra("huggingface_hub", "recipes", "Fetching pretrained weights").hf_hub_download
    write_weights(folder / "trunk.safetensors", read_weights(download(TRUNK, "model.safetensors")))
    write_drawings(folder / "drawings")


if __name__ == "__main__":
    typer.run(main)
