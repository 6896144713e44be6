"""The methods that a run compares: their names, and which weights go with which model."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from caffe_compat.errors import CaffeCompatError

OWN_WEIGHTS = Path("-")


def method_names(places: Sequence[str | Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths = [Path(place).resolve().parts[1:] for place in places]
    for depth in range(1, max(map(len, paths), default=0) + 2):
        names = ["-".join(parts[-depth:]) for parts in paths]
        if len(set(names)) == len(names):
            return names
    raise CaffeCompatError("the same method is named twice")


def require_one_task(methods: Iterable[object]) -> None:
    """`methods` holds models or their scores, whose types differ between the tasks."""
    if len({type(method) for method in methods}) > 1:
        raise CaffeCompatError("some of these look like boundary maps and some like label maps; choose with --task")


def named_models(models: Sequence[str], weights: Sequence[Path]) -> dict[str, tuple[str, Path | None]]:
    """Each model with its weights, by the name of its row. One model with several weights gives a row for each."""
    models = [*models] * len(weights) if len(models) == 1 and weights else models
    runs = list(zip(models, _weights_of(models, weights), strict=True))
    files = [model for model in dict.fromkeys(models) if Path(model).is_file()]
    model_names = {model: model.replace("/", "-") for model in models} | _file_names(files, set(models))
    weight_names = _file_names(list(dict.fromkeys(str(path) for _, path in runs if path)), set())
    named = {
        model_names[model] + (f" ({weight_names[str(path)]})" if path and len(runs) > 1 else ""): (model, path)
        for model, path in runs
    }
    if len(named) < len(runs):
        raise CaffeCompatError("the same method is named twice")
    return named


def _weights_of(models: Sequence[str], weights: Sequence[Path]) -> list[Path | None]:
    """Weights go in order to all the models, or else to those that are prototxt files."""
    takers = [Path(model).is_file() and Path(model).suffix.lower() != ".onnx" for model in models]
    if len(weights) == len(models):
        takers = [True] * len(models)
    if weights and len(weights) != sum(takers):
        raise CaffeCompatError(
            f"{len(weights)} --weights do not say which of {len(models)} models they are for; "
            f"give one for each --model, with {OWN_WEIGHTS} for a model's own"
        )
    given = (None if path == OWN_WEIGHTS else path for path in weights)
    return [next(given, None) if takes else None for takes in takers]


def _file_names(files: Sequence[str], taken: set[str]) -> dict[str, str]:
    """The files' stems, or more of their paths where those are alike."""
    stems = [Path(file).stem for file in files]
    distinct = len(set(stems) - (taken - set(files))) == len(stems)
    return dict(zip(files, stems if distinct else method_names(files), strict=True))
