"""Write the reference pages from the code's help texts, docstrings and comments: python docs/reference.py"""

import inspect
import re
import sys
from annotationlib import Format
from collections import defaultdict
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from typer.main import get_command

import caffe_compat
from caffe_compat.cli.groups import flat_parameters
from caffe_compat.cli.main import COMMANDS, build_app
from caffe_compat.layers.registry import LAYER_TYPES

FOLDER = Path(__file__).with_suffix("")
SCHEMA = Path(caffe_compat.__file__).parent / "schema"
NOTE = "<!-- Written by docs/reference.py. Edit the code, and run that script. -->"
# In the order of a reader's needs. Each class has the methods that users call.
INTERFACE = {
    "Running models": {
        "Detector": ("trace", "picture"),
        "Segmenter": ("objects", "picture", "legend"),
        "FrameModel": ("__call__", "stream"),
        "Predictor": ("__call__", "picture"),
        "Preprocessing": (),
        "Drawing": ("svg", "pixels"),
        "open_engine": (),
        "ModelSource": ("find",),
    },
    "Networks": {
        "load": (),
        "Net": ("run", "infer_shapes", "randomize", "forget"),
        "export_onnx": (),
        "register_layer": (),
        "Layer": ("setup", "settings", "add_blob"),
    },
    "Training": {
        "finetune": (),
        "FinetuneResult": ("improved",),
        "train": (),
        "read_settings": (),
        "Solver": ("step", "solve", "test", "snapshot", "restore", "close"),
        "read_scenes": (),
    },
    "Scoring": {
        "score_model": (),
        "score_models": (),
        **{f"evaluation.{name}": () for name in caffe_compat.evaluation.__all__},
        "evaluation.BoundaryScores": ("ods", "annotator_map", "summary"),
    },
    "Other programs' interfaces": {"dnn.readNetFromCaffe": (), "dnn.readNet": (), "dnn.Net": (), "pycaffe": ()},
    "Errors": {"CaffeCompatError": ()},
}
SETTINGS = {
    "`model_info`": ("model_info", "ModelInfo", "InputInfo", "WeightsDownload"),
    "Solvers": ("solver", "SolverParameter", "CurriculumStage"),
    "`scene_data_param` and `augment_param`": ("data", "SceneDataParameter", "SceneSource", "AugmentParameter"),
    "`structured_forest_param`": ("forest", "StructuredForestParameter"),
    "Transformer layers": (
        "transformer",
        *("MirrorEdgesParameter", "LayerNormParameter", "WindowAttentionParameter", "PositionEmbeddingParameter"),
    ),
}


def table(header: tuple[str, str], rows: list[tuple[str, str]]) -> str:
    cells = ([" ".join(cell.replace("|", "\\|").split()) for cell in row] for row in (header, ("---", "---"), *rows))
    return "\n".join(f"| {' | '.join(row)} |" for row in cells)


def commands() -> Iterator[str]:
    yield "# Commands"
    yield "`caffe-compat COMMAND --help` prints the same. Two values for an option that takes one are an error."
    yield " ".join(f"[`{name}`](#{name})" for name in COMMANDS)
    parsed: Any = get_command(build_app())
    for name in COMMANDS:
        function = import_module(f"caffe_compat.cli.{name}").command
        declared = {each.name: each for each in flat_parameters(function)}
        rows = [option_row(each, declared[each.name]) for each in parsed.commands[name].params]
        yield from (f"## {name}", inspect.getdoc(function) or "")
        yield from [table(("Argument or option", "Meaning"), rows)] * bool(rows)


def option_row(option: Any, declared: inspect.Parameter) -> tuple[str, str]:
    kind, settings = get_args(declared.annotation)
    choices = [value for each in (kind, *get_args(kind)) if get_origin(each) is Literal for value in get_args(each)]
    if option.param_type_name == "argument":
        names = (settings.metavar or declared.name).upper()
    else:
        spellings = sorted([*option.opts, *option.secondary_opts], key=lambda each: not each.startswith("--"))
        value = "" if option.is_flag else "|".join(choices) or settings.metavar or "VALUE"
        names = f"{', '.join(spellings)} {value}".strip()
    default = option.opts[0] if declared.default is True else declared.default
    ending = "Required." if default is declared.empty else f"Default: {default}." if default else ""
    return f"`{names}`", f"{settings.help or ''} {ending}"


def python() -> Iterator[str]:
    yield "# Python interface"
    yield "Everything here is reached through `import caffe_compat`. A path is a string or a `Path`."
    for title, names in INTERFACE.items():
        yield f"## {title}"
        for name, methods in names.items():
            found: Any = caffe_compat
            for part in name.split("."):
                found = getattr(found, part)
            yield f"### {name}"
            # Without an argument that is explained, it is not for users to make.
            is_made = inspect.isclass(found) and ("Args:" in found.__doc__ or name.endswith(("Settings", "Protocol")))
            if inspect.isfunction(found) or is_made:
                yield f"`{name}{arguments(found)}`"
            yield docstring(found)
            for method in methods:
                member = getattr(found, method)
                yield from (f"#### `{name}.{method}{arguments(member) if callable(member) else ''}`", docstring(member))


def arguments(function: Any) -> str:
    """Names and defaults. Annotations print differently from one version of NumPy or Python to the next."""
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def docstring(thing: Any) -> str:
    """With its sections of arguments as lists."""
    text = re.sub(r"\n {8}(?=\S)", " ", inspect.getdoc(thing) or "")
    text = re.sub(r"(?m)^(Args|Attributes|Returns|Raises):$", r"**\1**\n", text)
    return re.sub(r"(?m)^ {4}(?=\S)", "- ", re.sub(r"(?m)^ {4}(\w+(?:, \w+)*):", r"- `\1`:", text))


def layers() -> Iterator[str]:
    yield "# Layer types"
    yield "A type without a note is BVLC Caffe's, or its fork's, with all its options. See also [layers](../layers.md)."
    types: dict[type, list[str]] = defaultdict(list)
    for name, layer in sorted(LAYER_TYPES.items(), key=lambda each: each[0].lower()):
        if layer.built_in and layer.__module__.startswith("caffe_compat."):
            types[layer].append(f"`{name}`")
    yield table(("Types", "Notes"), [(", ".join(names), layer.__doc__ or "") for layer, names in types.items()])


def settings() -> Iterator[str]:
    yield "# Settings in prototxts"
    yield "These are the blocks and fields that Caffe lacks, as the schema declares them."
    for title, (file, *messages) in SETTINGS.items():
        text = (SCHEMA / f"{file}.proto").read_text(encoding="utf-8")
        blocks = "\n\n".join(
            re.findall(rf"(?m)^(?://.*\n)*message {name} {{\n(?:.*\n)*?}}", text)[0] for name in messages
        )
        blocks = re.sub(r"(?s)(message SolverParameter {\n).*?(  // The rest is ours\. )", r"\1  // ", blocks)
        yield from (f"## {title}", f"```protobuf\n{re.sub(r'optional | = [0-9]+(?=;| .default)', '', blocks)}\n```")


def pages() -> dict[Path, str]:
    writers = commands, python, layers, settings
    return {FOLDER / f"{write.__name__}.md": "\n\n".join([NOTE, *filter(None, write())]) + "\n" for write in writers}


if __name__ == "__main__":
    for path, content in pages().items():
        if "--check" not in sys.argv:
            path.write_text(content, encoding="utf-8")
        elif path.read_text(encoding="utf-8") != content:
            sys.exit(f"{path} is out of date; run python docs/reference.py")
