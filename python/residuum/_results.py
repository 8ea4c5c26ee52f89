"""What every method returns: arrays as attributes, a data frame, and a page."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, get_args, get_type_hints

import numpy as np

from . import _native
from ._arrays import ArrayLike, Doubles, Flags, Floats, Ints, to_numpy
from ._native import InputError
from ._paths import Path, to_write

if TYPE_CHECKING:
    import pandas

_DTYPES = {Doubles: np.float64, Floats: np.float32, Ints: np.int64, Flags: np.bool_}
_COLOURS = re.compile(r"\x1b\[[\d;]*m")


def _converted(value: Any, annotation: Any) -> Any:
    """A field of the library's JSON, in which `null` is also how NaN is written."""
    if value is None:
        return np.nan if annotation is float else None
    dtype = next((_DTYPES[kind] for kind in (annotation, *get_args(annotation)) if kind in _DTYPES), None)
    if dtype is None:
        return value
    return (
        np.array(value["cells"], dtype).reshape(value["shape"]) if isinstance(value, dict) else np.array(value, dtype)
    )


class Result:
    """A method's result. It prints as the command's output, and draws its page in a notebook."""

    warnings: list[str]
    """What was warned of while it was computed."""

    def __init__(self, report: _native.Report) -> None:
        self._report = report
        fields = json.loads(report.fields())
        for name, annotation in get_type_hints(type(self)).items():
            setattr(self, name, _converted(fields.get(name), annotation))

    def to_pandas(self) -> "pandas.DataFrame":
        """The main figures, one to a row, with a column for each axis. This needs pandas."""
        return self.to_frames()[0]

    def to_frames(self) -> "list[pandas.DataFrame]":
        """Every table of the result, from the main one on."""
        import pandas

        return [pandas.DataFrame(dict(columns)) for columns in self._report.tables()]

    def save_html(self, path: Path) -> None:
        """Write the page as one self-contained file."""
        self._report.save_html(to_write(path))

    def save_csv(self, path: Path) -> None:
        """Write every table as the command's `--csv` does, so that text stays text in a spreadsheet."""
        self._report.save_csv(to_write(path))

    def _repr_html_(self) -> str:
        return self._report.embedded()

    def __repr__(self) -> str:
        return _COLOURS.sub("", self._report.text()).rstrip()


class Measured(Result):
    """The result of running a task under many changes."""

    seconds: float
    fast: dict[str, Any] | None
    """Under `fast=True`: the `arithmetic` that was used, the cells `checked` in f32, and their `max_error`."""


def heat_map(
    values: ArrayLike, axes: Sequence[str] | Mapping[str, Iterable[Any] | None] = ("layer", "head"), title: str = ""
) -> Result:
    """Draw an array of your own. `axes` names its axes, and as a dict it also gives their ticks.

    >>> residuum.heat_map(norms, {"layer": None, "token": model.to_str_tokens(prompt)})
    """
    array = to_numpy(values).astype(np.float64, casting="same_kind")
    if array.ndim != len(axes) or not array.size:
        raise InputError(f"the axes are {list(axes)}, and the array has the shape {array.shape}")
    if "value" in axes or len(set(axes)) != len(axes):
        raise InputError(f"each axis needs a name of its own, and 'value' names the figures; these are {list(axes)}")
    described = []
    for name, size in zip(axes, array.shape, strict=True):
        given = axes[name] if isinstance(axes, Mapping) else None
        ticks = None if given is None else [str(tick) for tick in given]
        if ticks is not None and len(ticks) != size:
            raise InputError(f"the axis {name!r} has {size} cells and {len(ticks)} ticks")
        described.append((name, size, ticks))
    return Result(_native.heat_map({"axes": described, "values": array.ravel().tolist(), "title": title}))
