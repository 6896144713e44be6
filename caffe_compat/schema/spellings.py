"""Forks' other spellings of types and fields that we have, and their fields that change no result."""

from collections.abc import Callable

from caffe_compat.errors import CaffeCompatError, located
from caffe_compat.schema.messages import Message, describe, pb
from caffe_compat.schema.volumes import from_c3d, gather_window_lists

# A rewrite changes a layer in place. It may return a further layer, which then works in place on the first one's top.
Rewrite = Callable[[Message], Message | None]

BVLC_TYPES = frozenset(
    """AbsVal Accuracy ArgMax BNLL BatchNorm BatchReindex Bias Clip Concat ContrastiveLoss Convolution Crop
    Deconvolution Dropout DummyData ELU Eltwise Embed EuclideanLoss Exp Filter Flatten HDF5Output HingeLoss Im2col
    InfogainLoss InnerProduct Input LRN LSTM LSTMUnit Log MVN MultinomialLogisticLoss PReLU Parameter Pooling Power
    Python RNN ReLU Reduction Reshape SPP Scale Sigmoid SigmoidCrossEntropyLoss Silence Slice Softmax SoftmaxWithLoss
    Split Swish TanH Threshold Tile""".split()  # noqa: SIM905
)
_FLOAT_MAX = 3.4028234e38
_TYPE_HINTS = ("forward_type", "backward_type", "forward_math", "backward_math", "cudnn_math_override")
_LOADER_HINTS = ("threads", "parser_threads", "cache", "precache", "dataset_share_per_node")

# By message, the fields that only tune a fork's speed, memory or logging. The parser skips them, as it does `engine`.
HINTS = {
    "NetParameter": (
        *(f"default_{name}" for name in (*_TYPE_HINTS, "conv_algos_override")),
        *("global_grad_scale", "global_grad_scale_adaptive", "reduce_buckets", "eltwise_mem_sharing", "mem_param"),
    ),
    "SolverParameter": ("store_blobs_in_old_format", "solver_data_type", "richness"),
    "LayerParameter": (*_TYPE_HINTS, "debug"),
    "ConvolutionParameter": ("cudnn_convolution_algo_seeker", "conv_algos_override", "conv_algorithm"),
    "DataParameter": _LOADER_HINTS,
    "ImageDataParameter": _LOADER_HINTS,
    "TransformationParameter": ("use_gpu_transform",),
    "SaveOutputParameter": ("resize_param",),
}

# The types that users have registered layers of their own for. These are never rewritten.
USERS_TYPES: set[str] = set()
# Tests of a `python_param`, for whether the user has supplied its module. If so, that code runs and not ours.
USERS_MODULES: list[Callable[[Message], bool]] = []
# By module and class, the Python layers that we have built in.
_PYTHON_LAYERS = {
    ("rpn.proposal_layer", "ProposalLayer"): "RPNProposal",
    ("layers.text_proposal_layer", "ProposalLayer"): "TextProposal",
}


def _depthwise(layer: Message) -> None:
    """This type has one filter for each channel, whatever `num_output` and `group` say."""
    layer.convolution_param.filter_per_channel = True


def _relu6(layer: Message) -> Message | None:
    slope = layer.relu6_param.negative_slope or layer.relu_param.negative_slope
    layer.ClearField("relu6_param")
    if slope:
        layer.type, layer.relu_param.negative_slope = "ReLU", slope
        return pb.LayerParameter(type="Clip", clip_param={"min": -_FLOAT_MAX, "max": 6})
    layer.clip_param.min, layer.clip_param.max = 0, 6
    return None


def _bounded_relu(layer: Message) -> None:
    bounds = layer.brelu_param
    if not (bounds.HasField("minval") and bounds.HasField("maxval")):
        raise CaffeCompatError("brelu_param needs both minval and maxval")
    layer.clip_param.min, layer.clip_param.max = bounds.minval, bounds.maxval
    layer.ClearField("brelu_param")


def _transpose(layer: Message) -> None:
    layer.permute_param.order[:] = layer.transpose_param.dim
    layer.ClearField("transpose_param")


def _dilation(layer: Message) -> None:
    settings = layer.convolution_param
    for prefix in ("hole", "dilation"):
        names = [f"{prefix}_h", f"{prefix}_w"]
        for group in (names, ["hole"]):
            if any(map(settings.HasField, group)):
                if settings.dilation:
                    raise CaffeCompatError(f"the dilation is given twice, once as {' and '.join(group)}")
                settings.dilation[:] = [getattr(settings, name) for name in group]
                for name in group:
                    settings.ClearField(name)


def _torch_pooling(layer: Message) -> None:
    if layer.pooling_param.torch_pooling:
        layer.pooling_param.round_mode = pb.PoolingParameter.FLOOR
    layer.pooling_param.ClearField("torch_pooling")


def _scale_train(layer: Message) -> Message | None:
    """With false, training does not enlarge the kept values, and testing shrinks all values."""
    settings = layer.dropout_param
    scales = settings.scale_train
    settings.ClearField("scale_train")
    return None if scales else pb.LayerParameter(type="Power", power_param={"scale": 1 - settings.dropout_ratio})


def _scale_bias(layer: Message) -> None:
    """NVCaffe's BatchNorm may scale and shift too, and then has five blobs. A filler implies that."""
    settings = layer.batch_norm_param
    if layer.type == "BatchNorm" and (
        settings.scale_bias or any(map(settings.HasField, ("scale_filler", "bias_filler")))
    ):
        layer.type = "NVCaffeBatchNorm"
        for param in layer.param:  # the fork overrules both
            param.ClearField("lr_mult")
            param.ClearField("decay_mult")
    settings.ClearField("scale_bias")


def _known_python_layer(layer: Message) -> None:
    settings = layer.python_param
    if not any(is_supplied(settings) for is_supplied in USERS_MODULES):
        layer.type = _PYTHON_LAYERS.get((settings.module, settings.layer), layer.type)


# By type, our type and what else must change.
TYPES: dict[str, tuple[str, Rewrite | None]] = {
    "BReLU": ("Clip", _bounded_relu),
    "ChannelsPReLU": ("PReLU", None),
    "Convolution3D": ("Convolution", from_c3d),
    "ConvolutionDepthwise": ("Convolution", _depthwise),
    "DepthwiseConvolution": ("Convolution", None),
    "NdConvolution": ("Convolution", gather_window_lists),
    "NdPooling": ("Pooling", gather_window_lists),
    "Pooling": ("Pooling", gather_window_lists),
    "Pooling3D": ("Pooling", from_c3d),
    "PriorBoxClustered": ("PriorBox", None),
    "Python": ("Python", _known_python_layer),
    "ReLU6": ("Clip", _relu6),
    "SeLu": ("Selu", None),
    "SoftMax": ("Softmax", None),
    "Transpose": ("Permute", _transpose),
}
# By block, for any layer that has it.
BLOCKS: dict[str, Rewrite] = {
    "batch_norm_param": _scale_bias,
    "convolution_param": _dilation,
    "dropout_param": _scale_train,
    "pooling_param": _torch_pooling,
}


def is_hint(message_name: str, field_name: str) -> bool:
    return field_name == "engine" or field_name in HINTS.get(message_name, ())


def resolve_spellings(net: Message) -> None:
    """Rewrite `net` in place, so that it has only our spellings."""
    for index in reversed(range(len(net.layer))):
        layer = net.layer[index]
        if layer.type in USERS_TYPES:
            continue
        with located(describe(layer)):
            layer.type, rewrite = TYPES.get(layer.type, (layer.type, None))
            rewrites = [rewrite, *(each for block, each in BLOCKS.items() if layer.HasField(block))]
            for following in (each(layer) for each in rewrites if each):
                if following is not None:
                    net.layer.insert(index + 1, _placed_after(layer, following))


def _placed_after(layer: Message, following: Message) -> Message:
    following.name, following.source_line = f"{layer.name}_{following.type.lower()}", layer.source_line
    following.MergeFrom(
        pb.LayerParameter(bottom=layer.top, top=layer.top, include=layer.include, exclude=layer.exclude)
    )
    return following
