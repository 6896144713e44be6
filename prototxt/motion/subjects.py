"""`python -m caffe_compat.prototxt.motion.subjects PHOTOS FOLDER` finds where each photo's main subject ends.

FOLDER gets SAM 2.1's mask for each photo that has a clear subject, and two lists for `synthesize --photos`: of all
photos, and subjects.txt of those with a mask. Running it again goes on where it stopped.
"""

import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
import typer

from caffe_compat.data.scene_lists import LIST_NAME
from caffe_compat.errors import import_extra
from caffe_compat.files import visible_files, write_text
from caffe_compat.media import Array, Picture
from caffe_compat.media.images import IMAGE_SUFFIXES, read_image, resize, write_image
from caffe_compat.prototxt.blocks import imagenet_blob
from caffe_compat.training.iteration import lower_precision

SAM = "facebook/sam2.1-hiera-tiny"
# SAM was trained on 1024. This is enough for a small photo, and far quicker.
SIDE = 384
# As shares of the width and the height.
POINTS = [(0.5, 0.5), (0.35, 0.5), (0.65, 0.5), (0.5, 0.35), (0.5, 0.65)]
BOXES = [(0.05, 0.05, 0.95, 0.95), (0.2, 0.15, 0.8, 0.85)]


def open_sam(name: str) -> Any:
    transformers = import_extra("transformers", "recipes", "Finding the subjects of photos")
    config = transformers.Sam2Config.from_pretrained(name)
    config.prompt_encoder_config.image_size = SIDE
    config.vision_config.backbone_feature_sizes = [[SIDE // stride] * 2 for stride in (4, 8, 16)]
    model = transformers.Sam2Model.from_pretrained(name, config=config, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval()


@torch.no_grad()
def candidates(sam: Any, photo: Picture) -> tuple[Array, Array]:
    """The logits of three masks for each prompt, and the overlap that SAM expects each to have with an object."""

    def tensor(values: Any) -> torch.Tensor:
        return torch.tensor(np.asarray(values, np.float32), device=sam.device)[None]

    prompts = {"input_points": SIDE * tensor(POINTS)[:, :, None]}, {"input_boxes": SIDE * tensor(BOXES)}
    with lower_precision("fast", sam.device):
        features = sam.get_image_embeddings(tensor(imagenet_blob(resize(photo, SIDE, SIDE))))
        answers = [sam(image_embeddings=features, **prompt) for prompt in prompts]
    logits = torch.cat([each.pred_masks[0].flatten(0, 1) for each in answers])
    overlaps = torch.cat([each.iou_scores.flatten() for each in answers])
    return logits.float().cpu().numpy(), overlaps.float().cpu().numpy()


def subject(logits: Array, overlaps: Array, height: int, width: int) -> Array:
    """The largest mask that is sure, sharp and clear of the photo's rim. It is empty if there is none."""
    masks = logits > 0
    areas = masks.mean((1, 2))
    sharpness = (logits > 1).sum((1, 2)) / np.maximum((logits > -1).sum((1, 2)), 1)
    rim = np.concatenate([masks[:, 1], masks[:, :, 1], masks[:, :, -2], masks[:, -2, ::2]], 1).mean(1)
    suitable = (overlaps > 0.6) & (sharpness > 0.82) & (rim < 0.14) & (areas > 0.03) & (areas < 0.7)
    if not suitable.any():
        return np.zeros((height, width), bool)
    best = logits[np.argmax(suitable * areas * overlaps)]
    mask = (cv2.resize(best, (width, height), interpolation=cv2.INTER_CUBIC) > 0).view(np.uint8)
    _, pieces, facts, _ = cv2.connectedComponentsWithStats(mask)
    sizes = facts[:, cv2.CC_STAT_AREA]
    return np.asarray((pieces > 0) & (sizes > sizes[1:].max() / 20)[pieces])


def main(photos: Path, folder: Path, sam: str = SAM) -> None:
    model, rows = open_sam(sam), ["image\tregions\n"]
    for number, path in enumerate(visible_files(photos, IMAGE_SUFFIXES, recursive=True)):
        if not (mask := folder / f"{number}.png").exists():
            photo = read_image(path)
            write_image(mask, subject(*candidates(model, photo), *photo.shape[:2]))
        rows.append(f"{os.path.relpath(path, folder)}\t{mask.name if read_image(mask).any() else '-'}\n")
    write_text(folder / LIST_NAME, "".join(rows))
    write_text(folder / "subjects.txt", "".join(row for row in rows if not row.endswith("\t-\n")))


if __name__ == "__main__":
    typer.run(main)
