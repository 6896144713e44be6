"""What `--model` and `--weights` stand for: built-in names, users' files, and downloads."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing, suggest
from caffe_compat.files import PathLike, cache_folder
from caffe_compat.schema.messages import Message, pb
from caffe_compat.schema.text import read_message

logger = logging.getLogger(__name__)


def _data_folder(name: str) -> Path:
    """Inside the package once installed. In a checkout it is beside it, and the link to it may be a plain file."""
    inside = Path(__file__).parent / name
    return inside.resolve() if inside.is_dir() else inside.parent.parent / name


PROTOTXT = _data_folder("prototxt")
WEIGHTS = _data_folder("weights")


def built_in_files(ending: str) -> dict[str, Path]:
    """By name: prototxt/NAME/ENDING.prototxt is NAME, and prototxt/NAME/KIND_ENDING.prototxt is NAME/KIND."""
    paths = sorted(PROTOTXT.glob(f"*/*{ending}.prototxt"))
    return {f"{path.parent.name}/{path.stem.removesuffix(ending)}".rstrip("_/"): path for path in paths}


def built_in_models() -> dict[str, Path]:
    """The name of a folder's own model has hyphens for the folder's underscores."""
    models = {name if "/" in name else name.replace("_", "-"): path for name, path in built_in_files("deploy").items()}
    # Each of the thesis's full-width files serves for training too, so none is called deploy.
    others = ("solver", "train", "deploy")
    staged = (path for path in sorted(PROTOTXT.glob("two_stream/*.prototxt")) if not path.stem.endswith(others))
    return models | {f"two_stream/{path.stem}": path for path in staged}


def find_file(name: PathLike, known: Mapping[str, Path], what: str) -> Path:
    """The file of that name, or else the one of the `known` built-in files."""
    if Path(name).is_file():
        return Path(name)
    if str(name).lower() not in known:
        hint = suggest(str(name), known) or f" Built in: {listing(known)}."
        raise CaffeCompatError(f"{name}: no such file or built-in {what}.{hint}")
    return known[str(name).lower()]


def names_weights(weights: PathLike) -> bool:
    """Whether it is no file but a built-in model, whose weights it then stands for."""
    return not Path(weights).is_file() and str(weights).lower() in built_in_models()


@dataclass(frozen=True)
class ModelSource:
    """Everything that decides which network a command gets. Make one with `find`."""

    path: Path
    weights: Path | None = None
    dialect: str | None = None
    level: int | None = None
    stages: tuple[str, ...] = ()
    plugins: tuple[Path, ...] = ()
    partial: bool = False
    random_weights: bool = False
    built_in: bool = False

    @classmethod
    def find(
        cls,
        model: PathLike,
        weights: PathLike | None = None,
        dialect: str | None = None,
        *,
        level: int | None = None,
        stages: Iterable[str] | None = None,
        plugins: Iterable[PathLike] | None = None,
        partial: bool = False,
        random_weights: bool = False,
    ) -> ModelSource:
        """`model` is a prototxt, an ONNX file or a built-in name. `weights` is a file, or a built-in name too.

        The other arguments are those of `load`. With `random_weights`, the network gets seeded ones.

        Raises:
            CaffeCompatError: There is no such file or model.
        """
        if weights is not None and random_weights:
            raise CaffeCompatError("give --weights or --random-weights, not both")
        if weights is not None and names_weights(weights):
            if (own := cls.find(weights).weights_file()) is None:
                raise CaffeCompatError(f"{weights}: this built-in model has no weights of its own; name a file")
            weights = own
        path, built_in = find_file(model, built_in_models(), "model"), not Path(model).is_file()
        shipped = WEIGHTS / f"{str(model).lower()}.caffemodel"
        if weights is None and built_in and not random_weights and shipped.is_file():
            weights = shipped
        return cls(
            path,
            None if weights is None else Path(weights),
            dialect,
            level,
            (stages,) if isinstance(stages, str) else tuple(stages or ()),
            tuple(map(Path, plugins or ())),
            partial,
            random_weights,
            built_in,
        )

    @classmethod
    def of(cls, model: PathLike | ModelSource, weights: PathLike | None, dialect: str | None) -> ModelSource:
        """As `find`, for callers that also take a source as it is."""
        if not isinstance(model, ModelSource):
            return cls.find(model, weights, dialect)
        if weights or dialect:
            raise CaffeCompatError("a ModelSource has its own weights and dialect")
        return model

    @property
    def name(self) -> str:
        """What `--model` calls it."""
        names = (name for name, path in built_in_models().items() if self.built_in and path == self.path)
        return next(names, str(self.path))

    @property
    def is_onnx(self) -> bool:
        return self.path.suffix.lower() == ".onnx"

    def absolute(self) -> ModelSource:
        """The same files from any working folder."""
        weights, plugins = self.weights and self.weights.absolute(), tuple(path.absolute() for path in self.plugins)
        return replace(self, path=self.path.absolute(), weights=weights, plugins=plugins)

    def weights_file(self, download: bool = True) -> Path | None:
        """The weights to use, if any. Only a built-in model downloads, so no one's prototxt can make us connect."""
        if self.weights is not None or not self.built_in or self.random_weights:
            return self.weights
        return self._downloaded(read_message(self.path, pb.NetParameter).model_info.download, download)

    def trunk_file(self, info: Message, download: bool = True) -> Path | None:
        """The file with the layers that the weights may lack, if `info`, the model's `model_info`, names one."""
        return self._downloaded(info.download, download) if self.built_in and info.download.trunk else None

    @staticmethod
    def _downloaded(address: Message, download: bool) -> Path | None:
        target = cache_folder("weights") / address.file
        if download and address.file:
            fetch(address, target)
        return target if target.is_file() else None


def fetch(download: Message, target: Path) -> None:
    """Make sure that `target` is the file that a WeightsDownload describes."""
    import pooch

    if target.is_file() and pooch.file_hash(str(target)) == download.sha256:
        return
    pooch.get_logger().setLevel(logging.ERROR)
    failures = []
    for url in download.url:
        logger.info("Downloading %s", url)
        try:
            pooch.retrieve(url, f"sha256:{download.sha256}", target.name, target.parent)
        except ValueError:
            failures.append(f"{url} (wrong checksum)")
        except OSError as error:
            failures.append(f"{url} ({error.strerror or type(error).__name__})")
        else:
            return
    raise CaffeCompatError(
        f"could not download {' or '.join(failures)}. Get {download.file} (SHA-256 {download.sha256}) "
        f"and save it as {target}, or pass it with --weights"
    )


def catalogue() -> list[tuple[str, str, str]]:
    """Each built-in model's name, where its weights come from, and its description."""
    rows = []
    for name, path in built_in_models().items():
        net = read_message(path, pb.NetParameter)
        learns = any(path.parent.glob("*solver.prototxt"))
        elsewhere = "download" if net.model_info.HasField("download") else "train your own" if learns else "none needed"
        included = "included, with a download" if net.model_info.download.trunk else "included"
        rows.append((name, included if ModelSource.find(name).weights else elsewhere, net.model_info.description))
    return rows
