"""With an empty cache, a process that gives one result of each public network under 100 MB, beside `import torch`."""

import csv
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

from benchmarks.timing import milliseconds, process, race, shared, table
from caffe_compat.converters.weights.fitting import weights_of
from caffe_compat.converters.weights.formats import write_weights
from caffe_compat.errors import CaffeCompatError
from caffe_compat.loading import read_source, shaped_net
from caffe_compat.models import ModelSource

MOST_BYTES = 100 << 20
PROGRAM = """
import sys, numpy
from caffe_compat.inference.engine import open_engine
from caffe_compat.models import ModelSource
engine = open_engine(ModelSource.find(*sys.argv[1:]), device="cpu")
engine({name: numpy.ones((1, *shape[1:]), "float32") for name, shape in engine.signature.inputs.items()})
"""


def run(smoke: bool) -> None:
    wild, rows = shared("caffe/wild"), []
    with (wild / "MANIFEST.tsv").open(encoding="utf-8") as manifest:
        paths = [wild / row["path"] for row in csv.DictReader(manifest, delimiter="\t") if row["kind"] == "deploy"]
    with tempfile.TemporaryDirectory() as name, patch.dict(os.environ, CAFFE_COMPAT_CACHE=f"{name}/cache"):
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        weights = Path(name, "seeded.caffemodel")
        for path in [path for path in paths if not smoke or path.stem == "lenet"]:
            try:
                net = shaped_net(read_source(source := ModelSource(path))[0], source, "test")[0]
            except CaffeCompatError:  # it needs an option
                continue
            if 4 * sum(param.tensor.numel() for param in net.params) < MOST_BYTES:
                net.randomize()
                write_weights(weights, weights_of(net))
                runners = {
                    "emptying": lambda: shutil.rmtree(f"{name}/cache", ignore_errors=True),
                    "ours": process(sys.executable, "-c", PROGRAM, path, weights),
                    "torch": process(sys.executable, "-c", "import torch"),
                }
                seconds = race(runners, rounds=1 if smoke else 3, warm_up=0, pause=0)
                label = f"{path.relative_to(wild).parts[0]}, {path.stem}"
                rows.append([label, milliseconds(seconds["ours"]), f"{seconds['ours'] / seconds['torch']:.1f}"])
    table("The first result, at the declared size", ["Network", "ms", "In times `import torch`"], rows)
