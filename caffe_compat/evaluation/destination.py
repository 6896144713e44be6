"""Where a run's reports and plot go."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from caffe_compat.errors import CaffeCompatError
from caffe_compat.evaluation.folders import Scores
from caffe_compat.evaluation.methods import method_names
from caffe_compat.evaluation.plots import PLOT_SUFFIXES, plot
from caffe_compat.evaluation.reports import CURVE_FILE, read_curve, report_files, write_reports
from caffe_compat.files import PathLike, check_output_folder, refuse_overwriting


class Destination:
    """Made before any scoring, so that a mistake in the names costs no time.

    The plot goes to `plot_file`, or else to `output`, which is a plot's name or a folder for all the reports.
    `earlier` are the results of other runs to draw in it.
    """

    def __init__(
        self, plot_file: Path | None, output: PathLike | None, earlier: Sequence[Path], inputs: Sequence[Path]
    ) -> None:
        if output and str(output).lower().endswith(PLOT_SUFFIXES) and not Path(output).is_dir():
            if plot_file:
                raise CaffeCompatError(f"-o {output} and --plot {plot_file} both name the plot; give -o a folder")
            plot_file, output = Path(output), None
        self.folder = folder = Path(output) if output else None
        self.plot_file = plot_file or (folder / "plot.pdf" if folder else None)
        if earlier and not self.plot_file:
            raise CaffeCompatError("--compare adds curves to a plot; ask for one with --plot or -o")
        if output:
            try:
                check_output_folder(output)
            except CaffeCompatError as error:
                raise CaffeCompatError(f"{error}. -o takes a folder or a plot; for scores use --json > FILE") from None
        for parent in self.plot_file.parents if self.plot_file else ():
            if parent.exists() and not parent.is_dir():
                raise CaffeCompatError(f"{self.plot_file}: cannot be written, because {parent} is a file")
        if plot_file:
            if plot_file.suffix.lower() not in PLOT_SUFFIXES:
                raise CaffeCompatError(f"{plot_file}: a plot's name ends in .png, .svg or .pdf")
            refuse_overwriting([plot_file], inputs)
            # There it could replace a map, and the next run would take it for one.
            if plot_file.suffix.lower() == ".png" and any(
                map(plot_file.resolve().is_relative_to, map(Path.resolve, inputs))
            ):
                raise CaffeCompatError(f"{plot_file}: this lies among the maps that are scored; choose another place")
        curve_files = [place / CURVE_FILE if place.is_dir() else place for place in earlier]
        refuse_overwriting([folder / CURVE_FILE] if folder else [], curve_files)
        names = method_names([path.parent if path.name == CURVE_FILE else path for path in curve_files])
        self.curves = dict(zip(names, map(read_curve, curve_files), strict=True))

    def files(self, methods: Sequence[str]) -> list[Path]:
        """All that `write` may write for these methods."""
        return [*(report_files(self.folder, methods) if self.folder else ()), *filter(None, [self.plot_file])]

    def write(self, results: Mapping[str, Scores]) -> None:
        if self.folder:
            write_reports(self.folder, results)
        if self.plot_file:
            others = {f"{name} (earlier)" if name in results else name: curve for name, curve in self.curves.items()}
            plot(self.plot_file, results, others)
