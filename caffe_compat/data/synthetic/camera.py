"""What a real camera and a codec do to a pair of frames."""

from fractions import Fraction

import cv2
import numpy as np

from caffe_compat.data.augment import add_noise, log_uniform
from caffe_compat.data.synthetic.photos import clouds
from caffe_compat.media import Array


def shutter(rng: np.random.Generator) -> float:
    return float(rng.uniform(0.1, 0.7)) if rng.random() < 0.45 else 0.0


def _relit(rng: np.random.Generator, frame: Array) -> Array:
    """Light that changes from place to place, as on water, glossy paint or turning surfaces."""
    change = clouds(rng, frame.shape, log_uniform(rng, 4, 100)) * clouds(rng, frame.shape, 200).clip(0, 1)
    gain = cv2.convertScaleAbs(change, alpha=log_uniform(rng, 3, 20), beta=128)
    return cv2.multiply(frame, cv2.cvtColor(gain, cv2.COLOR_GRAY2RGB), scale=1 / 128)


def encoded(rng: np.random.Generator, frames: list[Array]) -> list[Array]:
    """The frames after H.264, whose blocks stand still, shift or jump where the scene does not."""
    import av

    height, width = frames[0].shape[:2]
    encoder, decoder = av.CodecContext.create("libx264", "w"), av.CodecContext.create("h264", "r")
    encoder.height, encoder.width, encoder.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
    encoder.time_base, encoder.thread_count, decoder.thread_count = Fraction(1, 25), 1, 1
    # Something comes before the first frame, so that it is predicted too. Now and then the next is a key frame.
    key_frames = 2 if rng.random() < 0.15 else 3
    settings = f"qp={rng.integers(20, 40)}:bframes=0:ref=1:scenecut=0:keyint={key_frames}"
    encoder.options = {"preset": "superfast", "x264-params": settings}
    even = [cv2.copyMakeBorder(frame, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE) for frame in frames]
    shown = [av.VideoFrame.from_ndarray(np.asarray(frame, np.uint8), format="rgb24") for frame in (even[-1], *even[:2])]
    packets = [packet for frame in (*shown, None) for packet in encoder.encode(frame)]
    before, *pair = (
        np.ascontiguousarray(frame.to_ndarray(format="rgb24")[:height, :width])
        for packet in (*packets, None)
        for frame in decoder.decode(packet)
    )
    return [*pair, before][: len(frames)]


def film(rng: np.random.Generator, frames: list[Array]) -> list[Array]:
    """The frames in some light and colour, a little soft, noisy or compressed, and not exposed quite alike."""
    color = np.eye(3, 4)
    if rng.random() < 0.6:
        saturation, contrast = rng.uniform(0.2, 1.1), log_uniform(rng, 0.22, 1.15)
        veil = (1 - min(contrast, 1)) * 200 * rng.random() ** 3
        color[:, :3], color[:, 3] = contrast * (saturation * np.eye(3) + (1 - saturation) / 3), veil
        color *= np.exp(rng.normal(0, 0.12, (3, 1)))
    softness = rng.uniform(0.4, 1.1) if rng.random() < 0.3 else 0
    noise = log_uniform(rng, 0.4, 6) if rng.random() < 0.5 else 0
    quality = int(rng.integers(30, 95)) if rng.random() < 0.2 else 0
    flicker = log_uniform(rng, 0.005, 0.12) if rng.random() < 0.4 else 0
    relit = rng.random() < 0.25

    filmed: list[Array] = []
    for frame in frames:
        if relit and filmed:
            frame = _relit(rng, frame)
        frame = cv2.transform(frame, color * np.exp(rng.normal(0, flicker) + rng.normal(0, flicker / 5, (3, 1))))
        if softness:
            frame = cv2.GaussianBlur(frame, (0, 0), softness)
        if noise:
            frame = add_noise(frame, noise, int(rng.integers(1 << 30)))
        if quality:
            packed = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, quality))[1]
            frame = np.asarray(cv2.imdecode(packed, cv2.IMREAD_COLOR))
        filmed.append(frame)
    return encoded(rng, filmed) if not quality and rng.random() < 0.5 else filmed
