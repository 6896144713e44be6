"""`python -m caffe_compat.prototxt.moving_objects.average WITH WITHOUT FILE` writes the mean of two sets of weights.

They must have the same start, and statistics from as many batches. The mean leans less on boundaries that are noise.
"""

from pathlib import Path

import typer

from caffe_compat.converters.weights.formats import read_weights, write_weights


def main(with_boundaries: Path, without: Path, file: Path) -> None:
    weights, others = read_weights(with_boundaries), read_weights(without).blobs
    for name, blobs in weights.blobs.items():
        partners = others.get(name) or [0 * blob for blob in blobs]  # the boundaries' own layers
        weights.blobs[name] = [(blob + other) / 2 for blob, other in zip(blobs, partners, strict=True)]
    write_weights(file, weights)


if __name__ == "__main__":
    typer.run(main)
