"""Reruns Tables 1 and 2 of Huang et al.: python -m caffe_compat.prototxt.segnet.tables --help"""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from caffe_compat.errors import CaffeCompatError
from caffe_compat.files import read_text, write_text
from caffe_compat.prototxt.segnet.plan import DataSet, markdown, runs_of
from caffe_compat.prototxt.studies import run_command, worker_pool


def command(
    output: Annotated[Path, typer.Option("-o", "--output", help="For inputs, weights and tables.md. Resumes.")],
    camvid: Annotated[Path | None, typer.Option(help="CamVid, in SegNet's layout.")] = None,
    davis: Annotated[Path | None, typer.Option(help="DAVIS, for object against background.")] = None,
    imagenet: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="timm's or torchvision's VGG-16. Adds Table 2.")
    ] = None,
    network: Annotated[Literal["segnet/narrow", "segnet/basic", "segnet"], typer.Option()] = "segnet/narrow",
    boundaries: Annotated[str, typer.Option(help="A model, or a folder with CamVid/SCENE.png and so on.")] = "motion",
    boundary_weights: Annotated[Path | None, typer.Option(help="The weights of the --boundaries model.")] = None,
    edges: Annotated[str, typer.Option(help="The model behind +3edges.")] = "edges",
    iterations: Annotated[int, typer.Option(min=1, help="Of a training on CamVid, in batches of 6.")] = 2000,
    davis_iterations: Annotated[int, typer.Option(min=1, help="Of a training on DAVIS.")] = 1000,
    shrink: Annotated[int, typer.Option(min=1, max=8, help="Divide the pictures' sides by this, to save time.")] = 1,
    seeds: Annotated[int, typer.Option(min=1, max=100)] = 3,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Trainings at a time.")] = 1,
    device: Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")] = None,
) -> None:
    """Train and score SegNet with each of the paper's inputs, and print the tables."""
    from caffe_compat.prototxt.segnet.study import Study

    given = ((DataSet.camvid, camvid, iterations), (DataSet.davis, davis, davis_iterations))
    if not (datasets := [make(str(folder.resolve()), length) for make, folder, length in given if folder]):
        raise CaffeCompatError("give --camvid, --davis or both")
    if imagenet and network == "segnet/basic":
        raise CaffeCompatError("SegNet-Basic has no VGG-16 in it, so it cannot start from --imagenet")
    study = Study(output, network, boundaries, boundary_weights, edges, imagenet, device, shrink)
    study.claim_folder(datasets)
    runs = runs_of(datasets, (1, 2) if imagenet else (1,), seeds)
    with worker_pool(jobs) as pool:
        for prepared in [pool.submit(study.prepare, data, split) for data in datasets for split in data.splits]:
            prepared.result()
        if imagenet:
            pool.submit(study.imagenet_start, datasets[0]).result()
        study.perform_all(runs, pool, jobs)
    tables = markdown({run: json.loads(read_text(study.scores_file(run))) for run in runs})
    write_text(output / "tables.md", tables)
    print(tables)


if __name__ == "__main__":
    run_command(command)
