"""A command's inputs, and the file that each result goes to."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

from caffe_compat.errors import CaffeCompatError, listing
from caffe_compat.files import (
    PathLike,
    check_output_folder,
    is_folder_name,
    refuse_overwriting,
    refuse_replacing,
    visible_files,
)
from caffe_compat.inference.clips import VIDEO_FRAME_NUMBER, InputClip, find_clips
from caffe_compat.media.images import IMAGE_SUFFIXES
from caffe_compat.media.video import DEFAULT_RATE, ENCODERS, VIDEO_SUFFIXES, WHOLE, Span

_FILE_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES | {".npy", ".flo", ".pfm", ".svg"}
_SYNONYMS = {".jpeg": ".jpg", ".tiff": ".tif"}


class Job:
    """Quick to make, so that mistakes in the arguments show before any model is loaded.

    `output` is one file if its suffix names a format, and a folder otherwise. `suffixes` are those on offer besides
    video, the default first.
    """

    def __init__(
        self,
        inputs: Sequence[PathLike],
        output: PathLike,
        suffixes: Sequence[str],
        format: str | None = None,
        fps: float | None = None,
        resume: bool = False,
        overwrite: bool = False,
        span: Span = WHOLE,
        side_by_side: bool = False,
        mute: bool = False,
    ) -> None:
        self.side_by_side, self.mute = side_by_side, mute
        self.output, self.resume, self.overwrite = Path(output), resume, overwrite
        self.is_one_file = self.output.suffix.lower() in _FILE_SUFFIXES and not is_folder_name(output)
        if not self.is_one_file:
            check_output_folder(output)
        self.suffix = self._suffix([*suffixes, *ENCODERS], format)
        self.is_video = self.suffix in ENCODERS
        if side_by_side and not (self.is_video or self.suffix in IMAGE_SUFFIXES):
            raise CaffeCompatError("--side-by-side needs a picture or video format")
        is_one_picture = self.is_one_file and not self.is_video
        self.clips = find_clips(inputs, None if self.is_one_file else self.output, span, animations=not is_one_picture)
        if span != WHOLE and not all(clip.is_video for clip in self.clips):
            raise CaffeCompatError("--start and --end are times in a video, and not for pictures")
        self.inputs = [path for clip in self.clips for path in clip.files]
        from_pictures = self.is_video and not all(clip.is_video for clip in self.clips)
        if fps is not None and not (from_pictures and 0.01 <= fps <= 1000):
            raise CaffeCompatError("--fps sets the rate, up to 1000, of a video that is written from pictures")
        self.rate = DEFAULT_RATE if fps is None else Fraction(fps).limit_denominator(1001)

    def target(self, name: str) -> Path:
        return self.output if self.is_one_file else self.output / f"{name}{self.suffix}"

    def video_targets(self) -> list[Path]:
        """One for each clip. Pictures take their folder's name, unless two videos would then share one."""
        names = [clip.names[0] if clip.is_video else _folder_name(clip) for clip in self.clips]
        if len({name.casefold() for name in names}) < len(names) or not all(names):
            names = [clip.names[0] for clip in self.clips]
        return [self.target(name) for name in names]

    def check(self, takes_pairs: bool, also_read: Iterable[Path] = ()) -> None:
        """Refuse if results would overwrite inputs, the user's other files or each other.

        Two frames may give one file if the task `takes_pairs`.
        """
        first = self.clips[0]
        several = not self.is_video and (first.is_video or len(first.files) > (2 if takes_pairs else 1))
        if self.is_one_file and (several or len(self.clips) > 1):
            raise CaffeCompatError(f"{self.output}: there are several results, so the output must be a folder")
        inputs = [*self.inputs, *also_read]
        refuse_overwriting(self._targets(inputs), inputs)
        if not self.resume:
            folders = {self.target(clip.names[0]).parent for clip in self.clips if clip.is_video}
            present = [path for folder in folders if folder.is_dir() for path in visible_files(folder, [self.suffix])]
            refuse_replacing(dict.fromkeys(self._targets(present)), self.overwrite)

    def check_extra(self, extra: Path, also_read: Iterable[Path] = ()) -> None:
        """Refuse a further output that is an input, another of the user's files or one of the results."""
        refuse_overwriting([extra], [*self.inputs, *also_read])
        refuse_replacing([extra], self.overwrite)
        if str(extra.resolve()).casefold() in (str(each.resolve()).casefold() for each in self._targets([extra])):
            raise CaffeCompatError(f"{extra}: one of the results goes there; choose another name")

    def _suffix(self, known: Sequence[str], format: str | None) -> str:
        asked = [f".{format.lower().lstrip('.')}"] if format else []
        asked += [self.output.suffix.lower()] if self.is_one_file else []
        suffix, *others = {_SYNONYMS.get(each, each) for each in asked or known[:1]}
        if others:
            raise CaffeCompatError(f"{self.output}: its suffix disagrees with --format {format}")
        if suffix not in known:
            formats = listing((each[1:] for each in known), len(known))
            raise CaffeCompatError(f"cannot write {suffix[1:]}; the formats are {formats}")
        return suffix

    def _targets(self, suspects: Iterable[Path]) -> list[Path]:
        """Every output. A video's frames are not counted yet, so of those only any that could be one of `suspects`."""
        if self.is_video:
            return self.video_targets()
        numbers = {match[0] for path in suspects if (match := VIDEO_FRAME_NUMBER.search(path.stem))}
        names = [name for clip in self.clips if not clip.is_video for name in clip.names]
        names += [clip.names[0] + number for clip in self.clips if clip.is_video for number in numbers]
        return [self.target(name) for name in names]


def _folder_name(clip: InputClip) -> str:
    return clip.names[0].rpartition("/")[0] or clip.files[0].parent.resolve().name
