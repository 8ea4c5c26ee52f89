"""Linear probes."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arrays import ArrayLike, Doubles, Floats, rows_of
from ._paths import Path, to_read, to_write
from ._results import Result


class Probe:
    """A linear classifier on the residual stream at one depth."""

    def __init__(self, held: _native.HeldProbe) -> None:
        self._held = held
        self.site = held.site()
        self.labels = held.labels()

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read what `save`, or the command `probe --out`, wrote."""
        return cls(_native.HeldProbe.load(to_read(path)))

    def save(self, path: Path) -> None:
        """Write it for `load`, or for the command line's `--probe`."""
        self._held.save(to_write(path))

    def predict(self, stream: ArrayLike) -> NDArray[Any]:
        """The label of each vector, as in `probe.predict(cache[probe.site])`."""
        rows, shape = rows_of(stream, None, "the stream")
        return np.array(self._held.predict({"rows": rows})).reshape(shape)

    def direction(self, label: str) -> Floats:
        """The direction in the stream toward one label, to steer along with `residuum.add`."""
        return self._held.direction(label)

    def __repr__(self) -> str:
        return f"<residuum.Probe of {len(self.labels)} labels at {self.site}>"


class Probes(Result):
    """A probe at each layer's input, and at the last layer's output. Index it by depth for the `Probe`."""

    accuracy: Doubles
    """On the test sentences, at each depth."""
    control: Doubles
    """The same for a control task, whose labels are random for each word."""
    majority: float
    """The accuracy of always giving the commonest label."""
    best: int
    """The depth with the highest accuracy."""

    @cached_property
    def _probes(self) -> list[Probe]:
        return [Probe(probe) for probe in _native.HeldProbe.each(self._held)]

    def __getitem__(self, depth: int) -> Probe:
        return self._probes[depth]
