"""The data sets and the training runs of the SegNet study."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class DataSet:
    name: str
    source: str
    # To train on, and to score.
    splits: tuple[str, str]
    classes: tuple[str, ...]
    iterations: int


@dataclass(frozen=True)
class Run:
    """One training. Table 1 is from scratch and Table 2 from ImageNet; `stage` names the extra input, if any."""

    data: DataSet
    table: int
    stage: str
    seed: int

    @property
    def name(self) -> str:
        return f"table{self.table}_{self.stage or 'rgb'}_seed{self.seed}"

    @property
    def stages(self) -> tuple[str, ...]:
        return (self.stage,) if self.stage else ()

    @property
    def earlier(self) -> Run | None:
        """The run whose filters for the extra channels this one starts from."""
        return replace(self, table=1) if self.table == 2 and self.stage else None
