"""What every method returns: frozen data that can tabulate, draw and save itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mechrl.core.files import PathLike, Stored, replacing

if TYPE_CHECKING:
    import altair as alt
    import pandas as pd

IMAGE_SUFFIXES = (".png", ".svg", ".pdf")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass(frozen=True, eq=False, repr=False)
class Result(Stored, ABC):
    """Unaveraged `values` with their controls, and the `settings` that reproduce them.

    A result holds data and never the model. Subclasses import pandas and Altair when they are
    needed, which keeps importing mechrl quick.
    """

    settings: Mapping[str, Any] = field(default_factory=dict, kw_only=True)

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """A tidy table."""

    @abstractmethod
    def plot(self) -> "alt.TopLevelMixin":
        """An Altair chart."""

    def save(self, path: PathLike) -> None:
        """Write the table (.csv), the chart (.png, .svg, .pdf, .html) or all data (.safetensors)."""
        suffix = Path(path).suffix.lower()
        if suffix == ".safetensors":
            return super().save(path)
        if suffix not in (".csv", ".html", *IMAGE_SUFFIXES):
            raise ValueError(
                f"Cannot tell what to write to {Path(path).name!r}. End the name with .csv for the "
                "table, .png, .svg, .pdf or .html for the chart, or .safetensors for all data."
            )
        with replacing(path) as temporary:
            if suffix == ".csv":
                self.to_frame().map(_as_text).rename(columns=_as_text).to_csv(
                    temporary, index=False
                )
            elif suffix == ".html":
                from mechrl.core.charts import standalone_page

                temporary.write_text(standalone_page(self.plot()), encoding="utf-8")
            else:
                options: dict[str, Any] = {"scale_factor": 2} if suffix == ".png" else {}
                self.plot().save(temporary, **options)
        return None

    def __repr__(self) -> str:
        table = self.to_frame().to_string(index=False, max_rows=24, float_format="{:.3g}".format)
        return f"{type(self).__name__}\n{table}"

    def _repr_html_(self) -> str:
        from mechrl.core.charts import to_svg

        return to_svg(self.plot())


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell
