"""HED as a plain PyTorch module, the way that ports of it are written. It is a peer, so it uses none of our code."""

import torch
from torch import nn

WIDTHS = ((64, 64), (128, 128), (256, 256, 256), (512, 512, 512), (512, 512, 512))
OFFSETS = (34, 35, 36, 38, 42)


class EagerHED(nn.Module):
    def __init__(self, weights):
        """`weights` has each Caffe layer's list of arrays."""
        super().__init__()

        def loaded(module, name):
            for parameter, blob in zip(module.parameters(), weights[name], strict=True):
                parameter.data = torch.tensor(blob).reshape(parameter.shape)
            return module

        self.stages, self.sides, channels = nn.ModuleList(), nn.ModuleList(), 3
        for stage, widths in enumerate(WIDTHS, 1):
            layers = [nn.MaxPool2d(2, ceil_mode=True)] if stage > 1 else []
            for index, width in enumerate(widths, 1):
                convolution = nn.Conv2d(channels, width, 3, padding=35 if channels == 3 else 1)
                layers += [loaded(convolution, f"conv{stage}_{index}"), nn.ReLU(inplace=True)]
                channels = width
            side, factor = [loaded(nn.Conv2d(channels, 1, 1), f"score-dsn{stage}")], 2 ** (stage - 1)
            if factor > 1:
                side.append(loaded(nn.ConvTranspose2d(1, 1, 2 * factor, factor), f"upsample_{factor}"))
            self.stages.append(nn.Sequential(*layers))
            self.sides.append(nn.Sequential(*side))
        self.fuse = loaded(nn.Conv2d(5, 1, 1), "new-score-weighting")

    def forward(self, x):
        (height, width), sides = x.shape[2:], []
        for stage, side, offset in zip(self.stages, self.sides, OFFSETS, strict=True):
            x = stage(x)
            sides.append(side(x)[:, :, offset : offset + height, offset : offset + width])
        return self.fuse(torch.cat(sides, 1)).sigmoid()
