"""The layers of a vision transformer, for the teacher. Load them with --plugin."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from caffe_compat.layers import register_layer


@register_layer("PatchTokens")
class PatchTokens(nn.Module):
    """A map of patch features (N, C, H, W) as a class token and H * W tokens that know their place."""

    def __init__(self, width: int, trained_size: int) -> None:
        super().__init__()
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, width, trained_size, trained_size), requires_grad=False)

    def forward(self, patches: Tensor) -> Tensor:
        placed = patches + functional.interpolate(self.positions, patches.shape[2:], mode="bicubic")
        return torch.cat([self.class_token.expand(patches.shape[0], -1, -1), placed.flatten(2).mT], 1)


@register_layer("TransformerBlock")
class TransformerBlock(nn.Module):
    """Attention and a perceptron, each normalised first and scaled by channel afterwards, as in DINOv2."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.gains = nn.Parameter(torch.ones(2, width))
        self.query_key_value = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        query, key, value = self.query_key_value(tokens).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
        tokens = torch.addcmul(tokens, self.gains[0], self.merge(attended))
        return torch.addcmul(tokens, self.gains[1], self.perceptron(tokens))


@register_layer("TokenMap")
class TokenMap(nn.Module):
    """The tokens of the patches, normalised, as a map like the second bottom."""

    def forward(self, tokens: Tensor, patches: Tensor) -> Tensor:
        normalised = functional.layer_norm(tokens[:, 1:], tokens.shape[2:])
        return normalised.mT.reshape(patches.shape).to(patches.dtype)
