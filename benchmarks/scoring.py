"""Scoring one BSDS picture, against pyEdgeEval."""

import json
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import interpreter, process, race, ratios, shared
from caffe_compat.evaluation import Protocol, read_truth
from caffe_compat.evaluation.counting import count_matches
from caffe_compat.evaluation.reading import read_prediction
from caffe_compat.evaluation.scores import Curve
from caffe_compat.evaluation.suppression import unit_range

PICTURE = "101085"

# Timed inside its process, so that neither side pays for starting up or for reading files.
PEER = """
import json, sys, time
import numpy as np
from pyEdgeEval.common.binary_label import evaluate_boundaries_threshold_multiple_gts as count
given = np.load(sys.argv[1])
levels, soft, truths = given["levels"], given["soft"], list(given["truths"])
start = time.perf_counter()
counts = count(levels, soft, truths, apply_nms=True)
print(json.dumps([time.perf_counter() - start, np.column_stack(counts).tolist()]))
"""


def run(smoke: bool) -> None:
    python = interpreter("PEERS_PYTHON")
    window = np.s_[:100, :100] if smoke else np.s_[:, :]
    soft = unit_range(read_prediction(shared(f"benchmark/soft/{PICTURE}.png")))[window]
    truths = [lines[window] for lines in read_truth(shared(f"benchmark/groundTruth/{PICTURE}.mat")).annotators]
    protocol = Protocol(thresholds=5 if smoke else 99)

    with tempfile.TemporaryDirectory() as folder:
        inputs = Path(folder) / "inputs.npz"
        np.savez(inputs, levels=protocol.levels, soft=soft, truths=truths)
        peer_seconds, peer_table = json.loads(process(python, "-c", PEER, inputs)().splitlines()[-1])
    seconds = race({"caffe-compat": lambda: count_matches(soft, truths, protocol)}, rounds=1 if smoke else 15)

    tables = {"pyEdgeEval": np.array(peer_table), "caffe-compat": count_matches(soft, truths, protocol).table}
    best = {name: f"{Curve.from_table(protocol.levels, table).best().f:.4f}" for name, table in tables.items()}
    title = f"Scoring BSDS500 picture {PICTURE} on one core: {protocol.thresholds} thresholds, {len(truths)} annotators"
    ratios(title, {"pyEdgeEval": peer_seconds, **seconds}, "pyEdgeEval", Best_F=best)
