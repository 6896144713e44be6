"""What `--precision fast` costs in accuracy, on the validation split of BSDS500."""

from benchmarks.peers import stock_hed
from benchmarks.timing import shared, table
from caffe_compat import Detector
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.truth import read_truth
from caffe_compat.evaluation import score_boundaries


def run(smoke: bool) -> None:
    scenes, rows = read_scenes(shared("data/BSDS500"), "val")[: 1 if smoke else None], []
    for name, model in {"HED, stand-in weights": stock_hed(), "edges": "edges"}.items():
        exact = None
        for precision in ("exact", "fast"):
            detector = Detector(model, precision=precision)
            maps = (detector(scene.image) for scene in scenes)
            scores = score_boundaries(maps, (read_truth(scene, motion=False) for scene in scenes))
            exact = exact or scores
            how = f"{detector.network.engine.description}, {detector.device}"
            figures = (f"{each:.4f}" for each in (scores.ods, scores.ois, scores.ap, exact.ods - scores.ods))
            rows.append([name, precision, how, *figures])
    table(f"{len(scenes)} pictures", ["Model", "Precision", "Back end", "ODS", "OIS", "AP", "ODS lost"], rows)
