"""A result's figures and page, apart from the library, so that they can be pickled."""

from typing import Any

from . import _native
from ._native import InputError
from ._paths import Path


class Snapshot:
    """It answers as the `_native.Found` that it was taken of does, but holds nothing for another call to take."""

    def __init__(self, found: _native.Found) -> None:
        self._fields = {name: found.read(name) for name in found.names()}
        self._json, self._text, self._embedded = found.json(), found.text(), found.embedded()
        self._html, self._csv, self._tables = found.html(), found.csv(), found.tables()

    def read(self, name: str) -> str | tuple[list[int], Any] | None:
        return self._fields.get(name)

    def names(self) -> list[str]:
        return list(self._fields)

    def json(self) -> str:
        return self._json

    def text(self) -> str:
        return self._text

    def embedded(self) -> str:
        return self._embedded

    def tables(self) -> list[list[tuple[str, Any]]]:
        return self._tables

    def save(self, parameter: str, path: Path) -> None:
        if parameter not in ("html", "svg", "csv"):
            self.product()
        if (text := self._csv if parameter == "csv" else self._html) is None:
            raise InputError("this result has no figures")
        _native.save_snapshot(text, parameter == "svg", path)

    def product(self) -> _native.Held:
        raise InputError("a pickled result has only its figures and its page; `save` what it made before pickling it")
