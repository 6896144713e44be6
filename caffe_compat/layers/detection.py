"""SSD's layers: the prior boxes, and the detections that offsets from them give."""

import math

import torch
from torch import Tensor

from caffe_compat.errors import CaffeCompatError
from caffe_compat.layers.base import Layer, Shape, refuse_fields, require_pictures, require_positive, show_shape
from caffe_compat.layers.indices import largest
from caffe_compat.layers.registry import register_layer
from caffe_compat.schema.messages import Message, enum_name


def _pair(settings: Message, both: str, prefix: str) -> tuple[float, float]:
    """(width, height) from either spelling; zeros where the prototxt gives neither."""
    names = (f"{prefix}_w", f"{prefix}_h")
    if not any(map(settings.HasField, names)):
        return (getattr(settings, both),) * 2
    if settings.HasField(both):
        raise CaffeCompatError(f"give {both}, or {names[1]} and {names[0]}, not both")
    require_positive(settings, *names)
    return getattr(settings, names[0]), getattr(settings, names[1])


@register_layer("PriorBox")
class PriorBox(Layer):
    """Boxes around each pixel of the first bottom, as shares of the second, the picture. Channel 1 has variances."""

    bottoms = (2, 2)
    corners: Tensor
    variances: Tensor

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.prior_box_param
        smallest, biggest = list(settings.min_size), list(settings.max_size)
        numbers = (*smallest, *biggest, *settings.aspect_ratio, *settings.variance)
        if not smallest or not all(0 < number < math.inf for number in numbers):
            raise CaffeCompatError("needs a min_size; sizes, aspect ratios and variances must be above 0")
        if len(biggest) not in (0, len(smallest)) or len(settings.variance) not in (0, 1, 4) or len(numbers) > 256:
            raise CaffeCompatError("give a max_size for each min_size or none, one variance or four, and few of each")
        ratios = [1.0]
        for ratio in settings.aspect_ratio:
            if all(abs(ratio - known) >= 1e-6 for known in ratios):
                ratios += [ratio, 1 / ratio] if settings.flip else [ratio]
        sizes: list[tuple[float, float]] = []
        for index, side in enumerate(map(int, smallest)):  # the fork cuts sizes to whole pixels
            sizes += [(length, length) for length in (side, *(math.sqrt(side * int(n)) for n in biggest[index:][:1]))]
            sizes += [(side * math.sqrt(ratio), side / math.sqrt(ratio)) for ratio in ratios[1:]]
        halves = torch.tensor(sizes, dtype=torch.float32) / 2
        self.register_buffer("corners", torch.cat((-halves, halves), 1), persistent=False)
        self.register_buffer("variances", torch.tensor((list(settings.variance or [0.1]) * 4)[:4]), persistent=False)
        self.picture, self.steps = _pair(settings, "img_size", "img"), _pair(settings, "step", "step")
        self.offset, self.clip = settings.offset, settings.clip

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        require_pictures(*bottoms)
        return [(1, 2, math.prod(bottoms[0][2:]) * self.corners.numel())]

    def forward(self, features: Tensor, picture: Tensor) -> Tensor:
        edges = []
        for index, axis in enumerate((3, 2)):
            cells, pixels = features.shape[axis], self.picture[index] or picture.shape[axis]
            places = torch.arange(cells, device=features.device)[:, None] + self.offset
            centres = places * self.steps[index] if self.steps[index] else places * pixels / cells
            edges.append([(centres + self.corners[:, side].float()) / pixels for side in (index, index + 2)])
        (left, right), (top, bottom) = edges
        boxes = torch.stack(torch.broadcast_tensors(left[None], top[:, None], right[None], bottom[:, None]), 3)
        boxes = boxes.clamp(0, 1) if self.clip else boxes
        return torch.stack((boxes, self.variances.float().expand_as(boxes))).reshape(1, 2, -1)


@register_layer("DetectionOutput")
class DetectionOutput(Layer):
    """Rows of (image, class, score, left, top, right, bottom), by image, then class, then falling score.

    How many there are depends on the values. With no detection at all, each image has a row of its number and -1s.
    """

    bottoms = (3, 4)
    sizes_vary = True

    def setup(self, *bottoms: Shape) -> None:
        settings = self.spec.detection_output_param
        require_positive(settings, "num_classes")
        refuse_fields(settings, "visualize", "save_file")
        refuse_fields(settings.save_output_param, "output_directory")
        # Early versions had these two outside nms_param.
        nms = settings.nms_param
        self.overlap: float = (settings if settings.HasField("nms_threshold") else nms).nms_threshold
        top_k = settings.top_k if settings.HasField("top_k") else nms.top_k if nms.HasField("top_k") else -1
        self.limits: tuple[int, int] = (top_k, settings.keep_top_k)
        self.eta: float = nms.eta
        if not (self.overlap >= 0 and 0 < self.eta <= 1) or 0 in self.limits:
            raise CaffeCompatError("nms_threshold must be from 0 up, eta from above 0 to 1, and the top_ks not 0")
        lowest = torch.finfo(torch.float32).min
        self.threshold = settings.confidence_threshold if settings.HasField("confidence_threshold") else lowest
        self.classes, self.background = settings.num_classes, settings.background_label_id
        self.box_sets = 1 if settings.share_location else self.classes
        self.code, self.scaled = enum_name(settings, "code_type"), not settings.variance_encoded_in_target

    def top_shapes(self, *bottoms: Shape) -> list[Shape]:
        priors = bottoms[2][2] // 4 if len(bottoms[2]) >= 3 and bottoms[2][1] == 2 else 0
        wanted = [((*bottoms[0], 0)[0], priors * count) for count in (4 * self.box_sets, self.classes)]
        if not priors or [(*shape[:1], math.prod(shape[1:])) for shape in bottoms[:2]] != wanted:
            raise CaffeCompatError(
                f"{priors} priors and num_classes {self.classes} need offsets and scores of "
                f"{' and '.join(map(show_shape, wanted))}, not {' and '.join(map(show_shape, bottoms[:2]))}"
            )
        return [(1, 1, 1, 7)]

    def forward(self, offsets: Tensor, scores: Tensor, priors: Tensor, *picture: Tensor) -> Tensor:
        batch, device = scores.shape[0], scores.device
        offsets = offsets.detach().float().reshape(batch, -1, self.box_sets, 4).transpose(1, 2)
        boxes = self._decoded(offsets, *priors[0].float().reshape(2, -1, 4)).expand(-1, self.classes, -1, -1)
        scores = scores.detach().float().reshape(batch, -1, self.classes).transpose(1, 2)
        scores, order = largest(scores, _at_most(scores.shape[2], self.limits[0]))
        boxes = boxes.gather(2, order[..., None].expand(-1, -1, -1, 4))

        classes = torch.arange(self.classes, device=device)[:, None]
        scores = scores.masked_fill(classes == self.background, -torch.inf)
        kept = self._survivors(boxes.flatten(0, 1), scores.flatten(0, 1)).reshape(batch, -1)
        if self.limits[1] > 0:
            contest = torch.where(kept > 0, scores.flatten(1), -torch.inf)
            best = largest(contest, _at_most(contest.shape[1], self.limits[1]))[1]
            kept = kept * torch.zeros_like(kept).scatter(1, best, torch.ones_like(best, dtype=kept.dtype))

        images = torch.arange(batch, device=device, dtype=torch.float32)[:, None]
        columns = torch.stack(torch.broadcast_tensors(images[..., None], classes.float(), scores), 3)
        blanks = torch.cat((images, images.new_full((batch, 6), -1)), 1)
        rows = torch.cat((torch.cat((columns, boxes), 3).reshape(-1, 7), blanks))
        chosen = torch.cat((kept.flatten(), (kept.sum() == 0).float().expand(batch)))
        return rows.index_select(0, torch.nonzero(chosen)[:, 0])[None, None]

    def _decoded(self, offsets: Tensor, priors: Tensor, variances: Tensor) -> Tensor:
        offsets = offsets * variances if self.scaled else offsets
        size = priors[:, 2:] - priors[:, :2]
        if self.code == "CORNER":
            return priors + offsets
        if self.code == "CORNER_SIZE":
            return priors + offsets * size.repeat(1, 2)
        centre = (priors[:, :2] + priors[:, 2:]) / 2 + offsets[..., :2] * size
        half = offsets[..., 2:].exp() * size / 2
        return torch.cat((centre - half, centre + half), -1)

    def _survivors(self, boxes: Tensor, scores: Tensor) -> Tensor:
        """Greedy suppression in each row of boxes, which come by falling score. 1 marks those that stay."""
        candidates = scores > self.threshold
        if torch.compiler.is_exporting():
            return self._survivors_in_onnx(boxes, scores, candidates)
        count = int(candidates.sum(1).max())
        boxes = boxes[:, :count]
        areas = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).prod(-1)
        kept, worst, limit = (
            torch.zeros_like(scores),
            torch.zeros_like(areas),
            torch.full_like(scores[:, 0], self.overlap),
        )
        for index in range(count):
            stays = candidates[:, index] & (worst[:, index] <= limit)
            kept[:, index] = stays
            box = boxes[:, index, None]
            common = (boxes[..., 2:].minimum(box[..., 2:]) - boxes[..., :2].maximum(box[..., :2])).clamp(min=0).prod(-1)
            worst = worst.fmax(common / (areas + areas[:, index, None] - common) * stays[:, None])
            limit = torch.where(stays & (limit > 0.5), limit * self.eta, limit)
        return kept

    def _survivors_in_onnx(self, boxes: Tensor, scores: Tensor, candidates: Tensor) -> Tensor:
        if self.eta != 1:
            raise CaffeCompatError("eta cannot be exported, as ONNX's NonMaxSuppression has one fixed threshold")
        limits = [torch.tensor([2**31 - 1]), torch.tensor([min(self.overlap, 1.0)]), torch.tensor([self.threshold])]
        unknown_count = torch.nonzero(candidates).shape[0]  # only a symbol: the exporter needs one for the shape
        picks = torch.onnx.ops.symbolic(
            "NonMaxSuppression", (boxes, scores[:, None], *limits), dtype=torch.int64, shape=(unknown_count, 3)
        )
        places = picks[:, 0] * scores.shape[1] + picks[:, 2]
        return scores.new_zeros(scores.numel()).scatter(0, places, torch.ones_like(places, dtype=scores.dtype))


def _at_most(count: int, limit: int) -> int:
    least: int = count if limit < 0 else torch.sym_min(count, limit)
    return least
