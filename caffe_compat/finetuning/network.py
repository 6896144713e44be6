"""The network to train, made from one that only runs: a data layer in front, and a loss on its map."""

from dataclasses import dataclass
from typing import Any

import torch

from caffe_compat.errors import CaffeCompatError
from caffe_compat.inference.engine import open_engine
from caffe_compat.inference.output_maps import place
from caffe_compat.inference.preprocessing import Preprocessing, resolve_info
from caffe_compat.loading import build_net
from caffe_compat.media import Map, Picture
from caffe_compat.media.frame_pair import FramePair
from caffe_compat.media.inputs import needs, network_input
from caffe_compat.models import ModelSource
from caffe_compat.net import Net, laid_out
from caffe_compat.schema.messages import Message, copied, pb

MAP, LOGITS, _LABEL = "finetune/map", "finetune/logits", "finetune/label"
_IGNORED = 255
_OVERLAP_WEIGHT = 0.5
_MARGIN = 1e-4  # keeps the logarithm of a probability finite


@dataclass(frozen=True)
class MapNetwork:
    """A network that gives one map for one picture. `info` is its complete ModelInfo."""

    net: Net
    info: Message
    output: str
    channel: int | None
    gives_logits: bool
    is_full_size: bool

    @classmethod
    def open(
        cls,
        source: ModelSource,
        blob: str | None,
        channel: int | None,
        sigmoid: bool,
        preprocessing: Preprocessing,
        resolution: int | None,
    ) -> MapNetwork:
        net, origin = build_net(source)[0], source.name
        signature = open_engine(source, [blob] if blob else None, "cpu", backend="torch").signature
        info = resolve_info(signature, str(source.path), preprocessing, resolution)
        (output, shape), size = next(iter(signature.outputs.items())), signature.inputs[info.input[0].name][2:]
        if needs(info.input):
            raise CaffeCompatError(f"{origin} looks at motion, but finetune takes single pictures; use `train`")
        if len(shape) != 4 or not place(shape[2:], size, signature.placements.get(output), is_resized=True):
            raise CaffeCompatError(f"{origin}: {output!r} is no map of the picture; pick a --blob that is")
        if (shape[1] > 1) if channel is None else not 0 <= channel < shape[1]:
            raise CaffeCompatError(
                f"{origin}: {output!r} has {shape[1]} channel(s): pick one from 0 to {shape[1] - 1} with --channel, "
                "or use `train` for label maps"
            )
        gives_logits = sigmoid or (info.logits and output == info.output)
        # A declared size that the strides divide may hide a map that other sizes do not get back whole.
        odd = {name: (*each[:2], each[2] + 1, each[3] + 1) for name, each in signature.inputs.items()}
        is_full_size = shape[2:] == size and (
            bool(info.height) or net.infer_shapes(odd)[output][2:] == (size[0] + 1, size[1] + 1)
        )
        return cls(net, info, output, channel if shape[1] > 1 else None, gives_logits, is_full_size)

    def for_training(self, scenes: dict[str, Any], augmentation: dict[str, Any]) -> Message:
        """A NetParameter. `scenes` and `augmentation` are the settings of its SceneData layer."""
        inputs = [each.name for each in self.info.input]
        net = pb.NetParameter(name=self.net.definition.proto.name, model_info={"input": self.info.input})
        net.layer.add(
            name="labels", type="SceneData", top=[*inputs, _LABEL], scene_data_param=scenes, augment_param=augmentation
        )
        layers = [_tunable(step.layer.spec) for step, _ in self.net.plan([self.output]) if not step.is_input]
        blob, gives_logits = self.output, self.gives_logits
        if not gives_logits and layers and layers[-1].type == "Sigmoid":
            blob, gives_logits = layers.pop().bottom[0], True
        net.layer.extend(layers)

        def add(name: str, kind: str, *bottoms: str, **settings: Any) -> str:
            net.layer.add(name=name, type=kind, bottom=bottoms, top=[name], **settings)
            return name

        if self.channel is not None:
            channels = [f"finetune/channel{index}" for index in range(self.net.shapes[self.output][1])]
            net.layer.add(name="finetune/channels", type="Slice", bottom=[blob], top=channels)
            blob = channels[self.channel]
        if not self.is_full_size:
            blob = add("finetune/resized", "Resample", blob, inputs[0], resample_param={"antialias": False})
        if gives_logits:
            add(MAP, "Sigmoid", add(LOGITS, "Power", blob))
        else:
            scale = 1 - 2 * _MARGIN
            yes = add("finetune/yes", "Log", add(MAP, "Power", blob), log_param={"scale": scale, "shift": _MARGIN})
            no = add("finetune/no", "Log", MAP, log_param={"scale": -scale, "shift": 1 - _MARGIN})
            add(LOGITS, "Eltwise", yes, no, eltwise_param={"coeff": [1, -1]})
        settings = {"ignore_label": _IGNORED, "normalization": "VALID"}
        add("finetune/loss", "SigmoidCrossEntropyLoss", LOGITS, _LABEL, loss_param=settings)
        # Alone, cross-entropy spends a short run on making the whole map dark, as nearly all pixels are background.
        overlap = {"loss_param": {"ignore_label": _IGNORED}, "loss_weight": [_OVERLAP_WEIGHT]}
        add("finetune/overlap", "SoftJaccardLoss", LOGITS, _LABEL, **overlap)
        return net

    @torch.no_grad()
    def map_of(self, trained: Net, picture: Picture, device: torch.device) -> Map:
        """What the network `for_training` finds in a whole picture."""
        pair = FramePair(picture)
        inputs = {each.name: torch.from_numpy(network_input(pair, each))[None].to(device) for each in self.info.input}
        found: Map = trained.run(laid_out(inputs), [MAP])[MAP][0, 0].float().cpu().numpy()
        if found.min() < -_MARGIN / 2 or found.max() > 1 + _MARGIN / 2:
            raise CaffeCompatError(
                f"{self.net.definition.origin}: {self.output!r} runs from {found.min():.3g} to {found.max():.3g}, so "
                "it is no probability: add --sigmoid if it holds logits"
            )
        return found.clip(0, 1)


def _tunable(spec: Message) -> Message:
    """It acts as in testing, since a few pictures give poor statistics."""
    spec = copied(spec)
    del spec.include[:], spec.exclude[:], spec.loss_weight[:]
    spec.phase = pb.TEST
    return spec
