"""The same networks at batch 1 in exact precision, with our kernels, OpenCV and OpenVINO held to AVX2."""

import os
from unittest.mock import patch

from benchmarks.networks import FP32, summary, timings
from benchmarks.peers import OPENCV
from benchmarks.timing import milliseconds, table
from caffe_compat.backends.native.compiling import Target

# ONNX Runtime has no such switch, so it is left out.
_PEERS_SWITCHES = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OPENCV_CPU_DISABLE": "AVX512-SKX"}


def run(smoke: bool) -> None:
    here = Target.here()
    older = Target(here.processor, tuple(each for each in here.features if not each.startswith(("avx512", "avxv"))))
    with patch.dict(os.environ, _PEERS_SWITCHES), patch.object(Target, "here", return_value=older):
        found = list(timings((OPENCV, FP32), ("exact",), (1,), smoke))
    rows = (
        [*each.label, each.best_peer, milliseconds(each.seconds["exact"]), f"{each.exact_ratio:.2f}x"] for each in found
    )
    table("Held to AVX2", ["Network", "Size", "Batch", "Best peer", "exact, ms", "Against it"], rows)
    summary("exact against the best fp32 peer", [each.exact_ratio for each in found])
