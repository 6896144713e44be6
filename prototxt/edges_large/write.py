"""The `edges-large` model: SAM 2.1's tiny image encoder, frozen, under a small top-down head."""

from collections.abc import Sequence
from typing import Any

from caffe_compat.prototxt.blocks import IMAGENET_INPUT, batch_norm, conv, conv_bn_relu, relu
from caffe_compat.prototxt.draft import Draft

TRUNK = "vision_encoder.backbone."
DOWNLOAD = {
    "file": "sam2.1-hiera-tiny.safetensors",
    "sha256": "48c14467e5cf9e51870511feb72c89688e82dd74523142c0538b663e193ac2a7",
    "url": [
        "https://huggingface.co/facebook/sam2.1-hiera-tiny/resolve/de431c4043854a71d8101e17995dfe596bf101a5/model.safetensors"
    ],
    "trunk": True,
}
# SAM attends to the whole of a picture of 1,024 pixels, which has this many tokens a side. Larger ones get windows.
WHOLE = 64
# Each block's heads and window. A block with more heads than the one before halves the size.
BLOCKS = ((1, 8), (2, 8), (2, 4), (4, 4), *((4, 14), (4, WHOLE)) * 3, (8, 14), (8, 7))
HEAD_DEPTH = 96
# What the head reads, from stride 2 on, and its own channels there.
FEATURES = {"stride2": 32, "stride4": 64, "stride8": 768, "stride16": 768}
WIDTHS = (32, 48, 80, 96)
FROZEN: dict[str, Any] = {"param": [{"lr_mult": 0}] * 2}


def _bilinear(net: Draft, name: str, bottom: str, channels: int, kernel: int, **settings: Any) -> str:
    settings |= {"weight_filler": {"type": "bilinear"}, "param": [{"lr_mult": 0}], "bias_term": False}
    return net.add(
        name, "Deconvolution", bottom, num_output=channels, kernel_size=kernel, stride=2, group=channels, **settings
    )


def _linear(net: Draft, name: str, bottom: str, outputs: int, top: str) -> str:
    return conv(net, name, bottom, outputs, 1, top=top, **FROZEN)


def _block(net: Draft, number: int, blob: str, heads: int, window: int, halves: bool) -> str:
    net.note(f"Block {number}")
    name, top, width = f"{TRUNK}blocks.{number}.", f"block{number}", heads * HEAD_DEPTH
    normal = net.add(f"{name}layer_norm1", "LayerNorm", blob, top=f"{top}_norm1", **FROZEN)
    if halves:
        wide = _linear(net, f"{name}proj", normal, width, f"{top}_wide")
        blob = net.add(f"{top}_pool", "Pooling", wide, pool="MAX", kernel_size=2, stride=2)
    settings = {"num_output": width, "heads": heads, "window": window}
    settings |= {"query_stride": 2} if halves else {"fit_windows": True} if window == WHOLE else {}
    seen = net.add(
        f"{name}attn.qkv", "WindowAttention", normal, top=f"{top}_attn", window_attention_param=settings, **FROZEN
    )
    blob = net.add(f"{top}_sum", "Eltwise", blob, _linear(net, f"{name}attn.proj", seen, width, f"{top}_proj"))
    normal = net.add(f"{name}layer_norm2", "LayerNorm", blob, top=f"{top}_norm2", **FROZEN)
    hidden = _linear(net, f"{name}mlp.proj_in", normal, 4 * width, f"{top}_hidden")
    net.add(f"{top}_gelu", "GELU", hidden, top=hidden)
    return net.add(top, "Eltwise", blob, _linear(net, f"{name}mlp.proj_out", hidden, width, f"{top}_mlp"))


def _doubled(net: Draft) -> str:
    net.note("The encoder sees the picture at twice its size.")
    return _bilinear(net, "doubled", "extended", 3, 3, pad=1)


def _trunk(net: Draft) -> list[str]:
    """The layers with weights have the names of SAM's modules, so its file loads as it is."""
    blob = _doubled(net)
    blob = conv(net, f"{TRUNK}patch_embed.projection", blob, HEAD_DEPTH, 7, stride=4, top="patches", **FROZEN)
    for name, settings in (("pos_embed", {"size": 7}), ("pos_embed_window", {"size": 8, "method": "TILE"})):
        net.add(
            TRUNK + name, "PositionEmbedding", blob, top=blob, position_embedding_param=settings, param=[{"lr_mult": 0}]
        )
    for number, (heads, window) in enumerate(BLOCKS):
        blob = _block(net, number, blob, heads, window, halves=heads > BLOCKS[max(number - 1, 0)][0])
    net.note("The features. The two finest are those that SAM's own mask decoder reads.")
    for level, (name, block) in enumerate((("stride2", "block0"), ("stride4", "block2"))):
        neck = _linear(net, f"vision_encoder.neck.convs.{3 - level}", block, 256, f"neck{level}")
        _linear(net, f"mask_decoder.conv_s{level}", neck, FEATURES[name], name)
    net.add("stride8", "Concat", "block6", "block9")
    net.add("stride16", "Split", blob)
    return list(FEATURES)


def _head(net: Draft, features: Sequence[str]) -> str:
    blob = ""
    for level in reversed(range(len(WIDTHS))):
        net.note(f"Head, stride {2 << level}")
        name, width = f"up{2 << level}", WIDTHS[level]
        terms = [batch_norm(net, conv(net, f"{name}_side", features[level], width, 1, bias_term=False))]
        if blob:
            coarse = _bilinear(net, f"{name}_whole", blob, width, 4, pad=1)
            terms.append(net.add(f"{name}_coarse", "Crop", coarse, terms[0], offset=[0]))
        if not level:
            picture = conv_bn_relu(net, "picture", "extended", 16, 5, stride=2)
            terms.append(batch_norm(net, conv(net, "picture_side", picture, width, 1, bias_term=False)))
        blob = net.add(f"{name}_sum", "Eltwise", *terms) if blob else terms[0]
        blob = conv_bn_relu(net, name, relu(net, blob), WIDTHS[level - 1] if level else 24)
    net.note("Full size")
    start: dict[str, Any] = {
        "weight_filler": {"type": "gaussian", "std": 0.01},
        "bias_filler": {"type": "constant", "value": -3},
    }
    whole = net.add("logits_whole", "Deconvolution", blob, num_output=1, kernel_size=5, stride=2, **start)
    return net.add("logits", "Crop", whole, "data", offset=[2])


def files() -> dict[str, object]:
    description = "Object boundaries in a picture: the most accurate, on SAM 2.1's image encoder"
    info = {"description": description, "input": [{"name": "data", **IMAGENET_INPUT}], "output": "edges"}
    deploy = Draft("edges-large", model_info=info | {"download": DOWNLOAD, "max_resolution": 1080})
    deploy.note()
    deploy.add("data", "Input", shape=[{"dim": [1, 3, 321, 481]}])
    deploy.note("The head knows the borders of BSDS500's sizes best. On others it would draw a frame.")
    deploy.add("extended", "MirrorEdges", "data", multiple=16, remainder=1)
    logits = _head(deploy, _trunk(deploy))
    deploy.note("The logits estimate a share of annotators, low for most true boundaries. This brightens them.")
    deploy.add("edges", "Sigmoid", deploy.add("contrast", "Power", logits, shift=2))

    head = Draft("edges-large head", "The head alone, which recipe.py trains on features that it has stored.")
    head.note()
    shapes = [[1, 3, 160, 160], *([1, count, *[80 >> level] * 2] for level, count in enumerate(FEATURES.values()))]
    head.add("features", "Input", top=["data", *FEATURES], shape=[{"dim": shape} for shape in shapes])
    head.add("extended", "Split", "data")
    for name in list(FEATURES)[2:]:
        head.add(f"{name}_dropout", "SpatialDropout", name, top=name, dropout_param={"dropout_ratio": 0.5})
    _head(head, list(FEATURES))
    # SAM's file lacks this layer's weights, so they go with the head's.
    head.add("unused", "Silence", _doubled(head), top=[])
    return {"deploy.prototxt": deploy, "head.prototxt": head}
