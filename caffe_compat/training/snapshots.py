"""Solverstate files, Caffe's own and ours, in both of its formats."""

import glob
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from caffe_compat.converters.weights.caffemodel import MAX_FILE_BYTES, decode_blob, encode_blob
from caffe_compat.converters.weights.stored import Blob
from caffe_compat.errors import CaffeCompatError, import_extra, located
from caffe_compat.files import PathLike, atomic_path, explained, read_bytes, write_bytes
from caffe_compat.schema.messages import Message, pb

_NOT_A_STATE = "not a solverstate, or one that is cut short or damaged"


@dataclass
class State:
    """`history` has a blob for each of the network's params, and then a second for each if the solver keeps two."""

    iteration: int
    weights_file: str
    history: list[Blob]
    current_step: int = 0
    # A RunState; None in Caffe's own files.
    run: Message | None = None
    average: list[Blob] = field(default_factory=list)


def snapshot_paths(prefix: str, iteration: int, solver: Message) -> tuple[Path, Path]:
    """The weights' file and the state's, named as Caffe names them."""
    suffix = ".h5" if solver.snapshot_format == solver.HDF5 else ""
    return Path(f"{prefix}_iter_{iteration}.caffemodel{suffix}"), Path(f"{prefix}_iter_{iteration}.solverstate{suffix}")


def snapshot_iteration(path: PathLike, prefix: str) -> int | None:
    """The iteration, if `path` is named as a snapshot with that prefix."""
    pattern = rf"{re.escape(os.path.realpath(f'{prefix}_iter_'))}(\d+)\.(caffemodel|solverstate)(\.h5)?"
    found = re.fullmatch(pattern, os.path.realpath(path))
    return int(found[1]) if found else None


def latest_state(prefix: str) -> Path | None:
    """The one written last. A longer run before this one may have left higher numbers."""
    folder, name = os.path.split(prefix)
    candidates = Path(folder).glob(f"{glob.escape(name)}_iter_*.solverstate*")
    states = [(path, number) for path in candidates if (number := snapshot_iteration(path, prefix)) is not None]
    return max(states, key=lambda state: (state[0].stat().st_mtime_ns, state[1]), default=(None,))[0]


def weights_beside(state: State, path: PathLike) -> Path:
    """The weights that go with the state in `path`. They are looked for beside it first, as snapshots get moved."""
    named = Path(state.weights_file.replace("\\", "/"))
    twin = Path(path).with_name(Path(path).name.replace(".solverstate", ".caffemodel"))
    for candidate in (Path(path).parent / named.name, twin, named):
        if candidate.is_file() and candidate != Path(path):
            return candidate
    raise CaffeCompatError(f"{path}: its weights, {named.name or twin.name}, are not beside it")


def write_state(path: Path, state: State) -> None:
    if path.suffix == ".h5":
        return _write_hdf5(path, state)
    if sum(blob.nbytes for blob in (*state.history, *state.average)) > MAX_FILE_BYTES:
        raise CaffeCompatError(f"{path}: a solverstate holds at most 2 GB; set snapshot_format: HDF5")
    stored = pb.StoredState(
        iter=state.iteration,
        learned_net=os.fsencode(state.weights_file),
        history=map(encode_blob, state.history),
        current_step=state.current_step,
        run=state.run,
        average=map(encode_blob, state.average),
    )
    write_bytes(path, stored.SerializeToString())


def read_state(path: PathLike) -> State:
    if ".caffemodel" in Path(path).name.lower():
        raise CaffeCompatError(f"{path}: these are weights; resume from the .solverstate, or start anew with -weights")
    state = _read_hdf5(path) if Path(path).suffix.lower() == ".h5" else _read_binary(path)
    if state.iteration < 0 or not all(np.isfinite(blob).all() for blob in (*state.history, *state.average)):
        raise CaffeCompatError(f"{path}: it holds NaN or a negative iteration; resume from an earlier snapshot")
    return state


def _read_binary(path: PathLike) -> State:
    content = read_bytes(path, MAX_FILE_BYTES)
    with located(path):
        try:
            stored = pb.StoredState.FromString(content)
            if not stored.HasField("iter"):
                raise DecodeError
            history, average = ([decode_blob(blob) for blob in blobs] for blobs in (stored.history, stored.average))
        except DecodeError:
            raise CaffeCompatError(_NOT_A_STATE) from None
    run = stored.run if stored.HasField("run") else None
    return State(stored.iter, os.fsdecode(stored.learned_net), history, stored.current_step, run, average)


def _write_hdf5(path: Path, state: State) -> None:
    h5py = import_extra("h5py", "hdf5", "snapshot_format: HDF5")
    with atomic_path(path) as draft, h5py.File(draft, "w") as file:
        file["iter"], file["current_step"] = np.array([[state.iteration], [state.current_step]], np.int32)
        file["learned_net"] = np.bytes_(os.fsencode(state.weights_file) + b"\0")
        if state.run is not None:
            file["run"] = np.frombuffer(state.run.SerializeToString(), np.uint8)
        for name, blobs in (("history", state.history), ("average", state.average)):
            file.create_group(name).update({str(index): blob for index, blob in enumerate(blobs)})


def _read_hdf5(path: PathLike) -> State:
    h5py = import_extra("h5py", "hdf5", "an HDF5 solverstate")
    with explained("read", path), h5py.File(path, "r") as file:
        try:
            groups = [file["history"], file.get("average", ())]
            columns = [[group[str(index)] for index in range(len(group))] for group in groups]
            if sum(blob.nbytes for blobs in columns for blob in blobs) > 8 * Path(path).stat().st_size:
                raise ValueError
            history, average = ([np.asarray(blob, np.float32) for blob in blobs] for blobs in columns)
            iteration, step = (int(np.ravel(file[name])[0]) for name in ("iter", "current_step"))
            run = pb.RunState.FromString(file["run"][()].tobytes()) if "run" in file else None
            weights_file = os.fsdecode(bytes(file["learned_net"][()])) if "learned_net" in file else ""
        except KeyError, ValueError, TypeError, IndexError, AttributeError, DecodeError:
            raise CaffeCompatError(f"{path}: {_NOT_A_STATE}") from None
    return State(iteration, weights_file, history, step, run, average)
