"""Python's numbers, lists and slices, written as the command line takes them."""

import operator
from collections.abc import Iterable
from typing import Any, TypeAlias

from ._arrays import is_tensor
from ._native import InputError

Where: TypeAlias = str | int | slice | Iterable["Where"]
"""Positions or layers: `-1`, `[0, 3]`, `range(3, 7)`, `slice(2, None)`, or text such as `"subject.last"`."""

Heads: TypeAlias = str | Iterable[str | tuple[int, int]]
"""Heads or neurons: `"9.9,9.6"`, `["9.9", "9.6"]` or `[(9, 9), (9, 6)]`."""


def _listed(value: Any) -> Any:
    return value.tolist() if is_tensor(value) or hasattr(value, "ndim") else value


def _index(value: Any) -> int:
    if isinstance(value, bool):
        raise TypeError("expected indices, not booleans; `np.flatnonzero` gives a mask's indices")
    return operator.index(value)


def where(value: Where | None) -> str:
    value = _listed(value)
    if value is None or isinstance(value, str):
        return "all" if value is None else value
    if isinstance(value, slice):
        if value.step not in (None, 1):
            raise InputError(f"{value} has a step; give a range or a list")
        return "..".join("" if end is None else str(operator.index(end)) for end in (value.start, value.stop))
    if isinstance(value, Iterable):
        return ",".join(map(where, value))
    return str(_index(value))


def indices(value: int | Iterable[int]) -> list[int]:
    value = _listed(value)
    return [_index(_listed(index)) for index in (value if isinstance(value, Iterable) else [value])]


def heads(value: Heads) -> str:
    if isinstance(value, str):
        return value
    words = []
    listed = _listed(value)
    for head in listed if isinstance(listed, Iterable) else [listed]:
        # As a float, head 9.10 would be 9.1.
        if not isinstance(head, str) and not (isinstance(head, tuple | list) and len(head) == 2):
            raise TypeError(f"expected heads or neurons such as '9.9,9.6' or [(9, 9), (9, 6)], not {value!r}")
        words.append(head if isinstance(head, str) else ".".join(map(str, indices(head))))
    return ",".join(words)
