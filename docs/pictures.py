"""Draw the manual's pictures from the sample photo, with the shipped weights.

python -m docs.pictures [HED_CAFFEMODEL]. The tutorial's pictures are drawn only if HED's weights are given.
"""

import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from PIL import Image, ImageDraw, ImageFont

from caffe_compat import Detector, ModelSource
from caffe_compat.data.layouts import read_scenes
from caffe_compat.data.scenes import Scene
from caffe_compat.data.synthetic.scenes import Synthesizer, write_scenes
from caffe_compat.inference.detector import Style
from caffe_compat.media.flow import dis_flow
from caffe_compat.media.images import read_image
from caffe_compat.studies.two_stream.figure import figure
from tests.project.manual import SAMPLE, edited_hed

DOCS = Path(__file__).parent
PHOTO = Image.open(SAMPLE)
PANEL = (420, 280)
CAPTION_HEIGHT, GAP = 30, 6


def panel(style: Style = "soft", resolution: int | None = None) -> Image.Image:
    detector = Detector(style=style, resolution=resolution)
    if style == "soft":
        return Image.fromarray(detector.picture(detector(PHOTO), invert=True)).resize(PANEL, Image.Resampling.LANCZOS)
    # The paths are shrunk, because shrinking their pixels would blur them.
    drawing, zoom = detector.trace(PHOTO), PANEL[0] / PHOTO.width
    paths = [path * zoom for path in drawing.paths]
    small = replace(drawing, paths=paths, size=PANEL[::-1], pen=drawing.pen and drawing.pen * zoom)
    return Image.fromarray(detector.picture(small.pixels(), invert=True))


def row(panels: dict[str, Image.Image]) -> Image.Image:
    """The panels side by side, each above its caption."""
    width, height = PANEL
    sheet = Image.new("RGB", (len(panels) * (width + GAP) - GAP, height + CAPTION_HEIGHT), (235, 235, 235))
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(18)
    for number, (caption, picture) in enumerate(panels.items()):
        left = number * (width + GAP)
        sheet.paste(picture, (left, 0))
        pen.text((left + width / 2, height + CAPTION_HEIGHT / 2), caption, "black", font, anchor="mm")
    return sheet


def save_grey(sheet: Image.Image, name: str) -> None:
    sheet.convert("L").point(lambda level: round(level / 15) * 15).save(DOCS / name, optimize=True)


def draw_tutorial(photo: Image.Image, weights: str) -> None:
    def bright(detector: Detector) -> Image.Image:
        return Image.fromarray(detector.picture(detector(PHOTO))).resize(PANEL, Image.Resampling.LANCZOS)

    fused, side = (bright(Detector("hed", weights, blob=blob)) for blob in (None, "sigmoid-dsn1"))
    with TemporaryDirectory() as folder:
        (edited := Path(folder) / "edited.prototxt").write_text(edited_hed())
        smaller = bright(Detector(ModelSource.find(edited, weights, partial=True)))
    row({"photo.jpg": photo, "--blob sigmoid-dsn1": side, "hed.png": fused}).save(DOCS / "hed.jpg", quality=80)
    row({"photo.jpg": photo, "hed.png": fused, "edited.png": smaller}).save(DOCS / "edited.jpg", quality=80)


def draw_streams() -> None:
    """On a synthetic scene that is made of the sample photo alone."""
    with TemporaryDirectory() as name:
        synthesizer = Synthesizer([[Scene("sample", SAMPLE)]], size=(288, 420), effects=False, seed=1)
        list(write_scenes(synthesizer, folder := Path(name) / "scenes", 1, jobs=1))
        (scene,) = read_scenes(folder)
        flow = dis_flow(read_image(scene.image), read_image(scene.next_image), "dis-fine")
        streams = (Detector("two-stream", blob=blob) for blob in ("spatial", "dynamic", None))
        Image.fromarray(figure(scene, flow, *streams)).save(DOCS / "papers/two-stream.jpg", quality=80)


def main() -> None:
    photo = PHOTO.resize(PANEL, Image.Resampling.LANCZOS)
    row({"photo": photo, "soft map": panel(), "lines": panel("lines")}).save(DOCS / "example.jpg", quality=88)
    save_grey(row({f"--resolution {side}": panel(resolution=side) for side in (128, 384, 1024)}), "resolutions.png")
    styles: tuple[Style, ...] = "soft", "lines", "scribble"
    save_grey(row({f"--style {style}": panel(style) for style in styles}), "styles.png")
    draw_streams()
    for weights in sys.argv[1:]:
        draw_tutorial(photo, weights)


if __name__ == "__main__":
    main()
