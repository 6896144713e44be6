"""Time and memory of whole `detect` processes as the picture grows to 24 megapixels."""

import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import photo, stock_hed
from benchmarks.timing import COMMAND, process, table
from caffe_compat.media.images import write_image

SIZES = ((1080, 1920), (2000, 3000), (4000, 6000))
# A small parent, because a child's peak counts the memory of the process that it was forked from.
PEAK_KILOBYTES = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run(smoke: bool) -> None:
    hed, rows = stock_hed(), []
    with tempfile.TemporaryDirectory() as folder:

        def measure(size, options):
            picture = Path(folder, "photo.jpg")
            write_image(picture, photo(*size))
            detect = (*COMMAND, "detect", picture, "-o", Path(folder, "out"), "--device", "cpu", *options)
            start = time.perf_counter()
            kilobytes = int(process(sys.executable, "-c", PEAK_KILOBYTES, *detect)())
            return time.perf_counter() - start, kilobytes * 1024

        for model, options in {"HED": ("--model", hed.path, "--weights", hed.weights), "edges": ()}.items():
            measure((32, 48), options)  # fills the cache
            for height, width in [(48, 64)] if smoke else SIZES:
                seconds, peak = measure((height, width), options)
                each = seconds / (height * width / 1e6)
                rows.append([model, f"{height}x{width}", f"{seconds:.1f}", f"{each:.2f}", f"{peak / 1e9:.2f}"])
    table("Exact precision", ["Model", "Size", "Seconds", "Seconds a megapixel", "Peak memory, GB"], rows)
