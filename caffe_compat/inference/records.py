"""What was found in each frame, gathered from several threads and printed in the order of the inputs."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from caffe_compat.inference.clips import InputClip
from caffe_compat.inference.shots import Shot
from caffe_compat.terminal import print_table


class Records:
    def __init__(self, clips: Sequence[InputClip]) -> None:
        self._places = {id(clip): place for place, clip in enumerate(clips)}
        self._entries: dict[tuple[int, int], dict[str, Any]] = {}

    def add(self, shot: Shot, predictions: Sequence[Mapping[str, Any]]) -> None:
        clip, index = shot.clip, shot.frame.number
        assert clip
        source = {"file": str(clip.files[0]), "frame": index} if clip.is_video else {"file": str(clip.files[index])}
        self._entries[self._places[id(clip)], index] = source | {"predictions": predictions}

    @contextmanager
    def printed(self, as_json: bool) -> Iterator[None]:
        """Print them when the block ends, even if some of the inputs could not be done."""
        try:
            yield
        finally:
            if self._entries:
                (_print_json if as_json else _print_table)([self._entries[place] for place in sorted(self._entries)])


def _print_json(entries: Sequence[dict[str, Any]]) -> None:
    print("[" + ",\n ".join(map(json.dumps, entries)) + "]")


def _print_table(entries: Sequence[dict[str, Any]]) -> None:
    rows = []
    for entry in entries:
        source = {name: entry[name] for name in ("file", "frame") if name in entry}
        for each in entry["predictions"] or [{"label": "(nothing)"}]:
            rows.append(row := source | each)
            if "score" in row:
                row["score"] = f"{row['score']:.4f}"
            if "box" in row:
                row["box"] = " ".join(f"{side:.0f}" for side in row["box"])
    header = [name for name in ("file", "frame", "class", "label", "score", "box") if any(name in row for row in rows)]
    print_table(header, ([row.get(name, "") for name in header] for row in rows), ("frame", "class", "score"))
