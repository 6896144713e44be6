"""The layer names that Caffe's ResNets and VGGs are known by."""

from collections.abc import Sequence

RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
VGG16_CONVOLUTIONS = (2, 2, 3, 3, 3)


def resnet_block(stage: int, index: int, blocks: Sequence[int]) -> str:
    """torchvision's `layer{stage}.{index}`. Beyond ResNet-50, the two middle stages go a, b1, b2 and not a, b, c."""
    numbered = max(blocks) > 6 and stage in (2, 3) and index > 0
    return f"res{stage + 1}{f'b{index}' if numbered else chr(ord('a') + index)}"


def resnet_norms(convolution: str) -> tuple[str, str]:
    """The BatchNorm and the Scale layer that follow a convolution."""
    ending = convolution.removeprefix("res") if convolution.startswith("res") else f"_{convolution}"
    return f"bn{ending}", f"scale{ending}"
