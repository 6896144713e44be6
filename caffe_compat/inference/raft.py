"""RAFT (Teed and Deng 2020) from torchvision, as a flow estimator."""

import math
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional

from caffe_compat.backends.devices import torch_device
from caffe_compat.backends.out_of_memory import out_of_memory_explained
from caffe_compat.errors import CaffeCompatError, import_extra
from caffe_compat.files import explained
from caffe_compat.media import Flow, Picture
from caffe_compat.media.flow import check_frames, resize_flow
from caffe_compat.media.images import resize
from caffe_compat.tf32 import without_tf32
from caffe_compat.threads import ProcessLock

# RAFT compares all pairs of pixels, so its memory grows with the square of this: about 1.5 GB here.
MAX_RAFT_PIXELS = 1_000_000
_SMALLEST_SIDE, _STRIDE = 128, 8


class Raft:
    """`size` is "large" or "small". Without `weights`, a torchvision state dict, torchvision downloads its own."""

    def __init__(self, size: str, weights: Path | None, device: str | None, fast: bool = False) -> None:
        self.device = torch.device(torch_device(device))
        try:
            models = import_extra("torchvision.models.optical_flow", "raft", "RAFT")
        except RuntimeError as error:
            raise CaffeCompatError(
                f"torchvision does not fit this build of torch ({error}); install the two together"
            ) from error
        build = getattr(models, f"raft_{size}")
        if weights is None:
            # Trained on FlyingChairs and FlyingThings3D. The large default has also seen Sintel and KITTI.
            chosen = getattr(models, f"Raft_{size.title()}_Weights").C_T_V2
            try:
                self.model = build(weights=chosen)
            except OSError as error:
                raise CaffeCompatError(f"could not download {chosen.url}. Get it and pass it as the weights") from error
        else:
            self.model = build()
            with explained("read", weights), weights.open("rb") as file:
                try:
                    self.model.load_state_dict(torch.load(file, "cpu", weights_only=True))
                except Exception as error:  # a foreign file fails in the archive, the unpickler or the fit
                    raise CaffeCompatError(f"{weights}: not weights for torchvision's raft_{size}") from error
        self.model.eval().to(self.device)
        self.half = fast and self.device.type == "cuda"
        self._lock = ProcessLock()  # the model keeps each pair's correlations in itself

    def __call__(self, first: Picture, second: Picture) -> Flow:
        check_frames(first, second)
        full_height, full_width = first.shape[:2]
        shrink = min(1.0, math.sqrt(MAX_RAFT_PIXELS / (full_height * full_width)))
        height, width = max(1, round(full_height * shrink)), max(1, round(full_width * shrink))
        below, right = (max(_SMALLEST_SIDE - side, -side % _STRIDE) for side in (height, width))
        pair = torch.from_numpy(np.stack([resize(frame, height, width) for frame in (first, second)]))
        with (
            self._lock,
            torch.inference_mode(),
            torch.autocast(self.device.type, enabled=True) if self.half else without_tf32(self.device),
            out_of_memory_explained("free some, or give RAFT smaller frames"),
        ):
            pair = pair.to(self.device).permute(0, 3, 1, 2) / 127.5 - 1
            pair = functional.pad(pair, (0, right, 0, below), mode="replicate").contiguous()
            flow = self.model(pair[:1], pair[1:])[-1][0, :, :height, :width]
            found = flow.permute(1, 2, 0).float().contiguous().cpu().numpy()
        return resize_flow(found, full_height, full_width)
