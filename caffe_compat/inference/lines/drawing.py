"""Lines as paths, which become pixels or SVG."""

from dataclasses import dataclass

import cv2
import numpy as np

from caffe_compat.evaluation.thinning import thin
from caffe_compat.inference.lines.curves import fit_curves
from caffe_compat.inference.lines.pen_order import in_pen_order
from caffe_compat.inference.output_maps import Size
from caffe_compat.media import Array, Map

_FRACTION_BITS = 4


@dataclass(frozen=True)
class Drawing:
    """The lines of a picture whose height and width are `size`.

    Attributes:
        paths: float32 (N, 2) arrays of x and y, with (0, 0) at the centre of the top left pixel. A closed loop ends on
            its first point.
        detail: the side of a pixel of the traced map, in the picture's pixels.
        pen: the width of a scribble's strokes in the picture's pixels, or None for thin lines.
    """

    paths: list[Array]
    size: Size
    detail: float
    pen: float | None = None

    def pixels(self) -> Map:
        """float32 (H, W): 1 on the lines and 0 elsewhere."""
        canvas = np.zeros(self.size, np.uint8)
        paths = [np.rint(path * 2**_FRACTION_BITS).astype(np.int32) for path in self.paths]
        cv2.polylines(canvas, paths, False, (1,), round(self.pen or 1), shift=_FRACTION_BITS)
        return (canvas if self.pen else thin(canvas)).astype(np.float32)

    def svg(self) -> str:
        """An SVG file's text: black Bézier curves on no background, in an order that suits a pen plotter."""
        height, width = self.size
        paths = (f'<path d="{_path_data(path + 0.5, self.detail / 3)}"/>\n' for path in in_pen_order(self.paths))
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
            f'\n<g fill="none" stroke="black" stroke-width="{self.pen or self.detail:.2f}" stroke-linecap="round" '
            f'stroke-linejoin="round">\n{"".join(paths)}</g>\n</svg>\n'
        )


def _path_data(path: Array, tolerance: float) -> str:
    points = np.ascontiguousarray(path, np.float64).view(np.complex128).ravel()
    numbers = fit_curves(points, tolerance).view(np.float64).tolist()
    text = ("M{:.2f} {:.2f}" + "C{:.2f} {:.2f} {:.2f} {:.2f} {:.2f} {:.2f}" * (len(numbers) // 6)).format(*numbers)
    return text + "Z" * bool((path[0] == path[-1]).all())
