"""Sites: their names as TransformerLens writes them, and their arrays in its shapes."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from . import _native
from ._arrays import ArrayLike, Batch, Flags, Floats, batch_of, flat, prompts_of, shaped
from ._native import InputError

Name: TypeAlias = str | tuple[str, int] | tuple[str, int, str]
"""A site, as `"blocks.9.attn.hook_z"`, `("z", 9)`, `"z9"` or `("normalized", 9, "ln1")`."""

Filter: TypeAlias = Name | Iterable[Name] | Callable[[str], bool]
"""A site, several, a test of each site's name, or a kind such as `"pattern"` for that kind in every layer."""

_SYNONYMS = {"query": "q", "key": "k", "value": "v", "attn": "pattern", "attn_logits": "attn_scores"}
_SYNONYMS |= {"mlp_pre": "pre", "mlp_post": "post"}
_MODULES = dict.fromkeys(["q", "k", "v", "q_normed", "k_normed", "attn_scores", "pattern", "z", "result"], "attn")
_MODULES |= dict.fromkeys(["pre", "pre_linear", "post", "routing"], "mlp")


def get_act_name(name: str, layer: int | None = None, layer_type: str | None = None) -> str:
    """A site's full name: `get_act_name("z", 9)` is `"blocks.9.attn.hook_z"`."""
    if "." in name or name.startswith("hook_"):
        return name
    if short := re.fullmatch(r"([a-z_]+)(\d+)(ln[12])?", name):
        name, layer, layer_type = short[1], int(short[2]), short[3]
    name = _SYNONYMS.get(name, name)
    if name in ("scale", "normalized") and layer is None:
        layer_type = "ln_final"
    parts = [None if layer is None else f"blocks.{layer}", _MODULES.get(name, layer_type), f"hook_{name}"]
    return ".".join(part for part in parts if part)


class Sites:
    """The sites of one model."""

    def __init__(self, handle: _native.Handle, layers: int) -> None:
        self._handle: _native.Handle | None = handle
        self.layers = layers
        # The shape of one position's values. `None` stands for the number of keys.
        self._rows = {name: tuple(shape) for name, shape in _native.sites(handle)}
        self.names = list(self._rows)
        # The pass does not keep these, and a cache works each out from the first of its inputs that it has.
        last = ["ln_final.hook_in", f"blocks.{layers - 1}.hook_resid_post"]
        self.derived = {"ln_final.hook_scale": last, "ln_final.hook_normalized": last}
        for layer in range(layers):
            block = f"blocks.{layer}"
            after = "mid" if f"{block}.hook_resid_mid" in self._rows else "pre"
            for norm, inputs in [("ln1", ["hook_resid_pre"]), ("ln2", ["hook_mlp_in", f"hook_resid_{after}"])]:
                if f"{block}.{norm}.hook_normalized" in self._rows:
                    self.derived[f"{block}.{norm}.hook_scale"] = [f"{block}.{name}" for name in inputs]

    @property
    def handle(self) -> _native.Handle:
        if self._handle is None:
            raise InputError("this needs the model's weights, which a pickled cache does not have")
        return self._handle

    def __getstate__(self) -> dict[str, Any]:
        """A pickled cache needs the sites' names, and not the model."""
        return {**self.__dict__, "_handle": None}

    def spelled_out(self, name: Name) -> str:
        """The full name, whether or not the model has such a site."""
        if isinstance(name, str):
            return get_act_name(name)
        if not _is_short_name(name):
            raise TypeError(f"expected a site such as 'blocks.9.attn.hook_z' or ('z', 9), not {name!r}")
        kind, layer, *module = name
        return get_act_name(kind, layer + self.layers if -self.layers <= layer < 0 else layer, *module)

    def find(self, name: Name) -> str:
        full = self.spelled_out(name)
        if full in self._rows:
            return full
        if f"blocks.0.{full}" in self._rows:
            raise InputError(f"{name!r} needs a layer, as in ({name!r}, 0)")
        if full.startswith("blocks.-"):
            raise InputError(f"there is no site {name!r}: the model has {self.layers} layers")
        if full in self.derived:
            raise InputError(f"{full} can only be read from a cache; to change it, change {self.derived[full][0]}")
        if self._handle is None:
            raise InputError(f"the model has no site {name!r}")
        _native.check_site(self._handle, full)
        return full

    def select(self, wanted: Filter, to_read: bool = False) -> list[str]:
        """The sites that a filter lets through, in the order of the forward pass.

        If they are only `to_read`, a norm's scale stands for that norm's input.
        """
        derived = self.derived if to_read else {}
        if callable(wanted):
            chosen = {name for name in self.names if wanted(name)}
            chosen |= {inputs[0] for name, inputs in derived.items() if wanted(name) and chosen.isdisjoint(inputs)}
            return [name for name in self.names if name in chosen]
        names: Iterable[Any] = [wanted] if isinstance(wanted, str) or _is_short_name(wanted) else wanted
        chosen = set()
        for name in names:
            if (full := self.spelled_out(name)) in derived:
                chosen.add(derived[full][0])
                continue
            is_kind = isinstance(name, str) and not re.search(r"[.\d]", name)
            in_layers = {get_act_name(name, layer) for layer in range(self.layers)} if is_kind else set()
            chosen |= in_layers & self._rows.keys() or {self.find(name)}
        return [name for name in self.names if name in chosen]

    def _has_keys(self, name: str) -> bool:
        return self._rows[name][-1] is None

    def position_axis(self, name: str) -> int:
        """In a batch. In a pattern it is the queries'."""
        return 2 if self._has_keys(name) else 1

    def later_keys(self, name: str, shape: tuple[int, ...]) -> Flags | None:
        """For scores or a pattern: `[query, key]`, true where the key comes after the query."""
        queries, keys = shape[-2:]
        return ~np.tri(queries, keys, keys - queries, dtype=bool) if self._has_keys(name) else None

    def _stored_shape(self, name: str, length: int) -> tuple[int, ...]:
        return (length, *(length if size is None else size for size in self._rows[name]))

    def shape(self, name: str, length: int) -> tuple[int, ...]:
        """The shape of one prompt's values."""
        stored = self._stored_shape(name, length)
        return (stored[1], length, length) if self._has_keys(name) else stored

    def unpack(self, name: str, values: Floats, lengths: Sequence[int]) -> Batch:
        """The library's rows, as TransformerLens lays them out."""
        batch = batch_of(values, [self._stored_shape(name, length) for length in lengths])
        if not self._has_keys(name):
            return batch
        # The library has `[query, head, key]`.
        return [part.swapaxes(0, 1) for part in batch] if isinstance(batch, list) else batch.swapaxes(1, 2)

    def aligned(self, name: str, values: Floats, tables: Sequence[tuple[int, int]]) -> tuple[Floats, Flags | None]:
        """One array of some tables, each given by its rows and its width, in which all end at the last position.

        If some had to be padded, it comes with a mask that is true for the others' values in what `pack` gives.
        """
        # In scores and patterns, each head's part of a row has a value for each key so far.
        *heads, _ = self._rows[name]
        parts = math.prod(size or 1 for size in heads)
        rows, width = map(max, zip(*tables, strict=True))
        shape, is_own = (len(tables), rows, parts, width // parts), None
        if len(set(tables)) > 1:
            is_own = np.zeros(shape, dtype=bool)
            for own, (own_rows, own_width) in zip(is_own, tables, strict=True):
                own[rows - own_rows :, :, (width - own_width) // parts :] = True
            is_own = is_own.reshape(-1)
            padded = np.zeros(shape, dtype=np.float32)
            if name.endswith("hook_attn_scores"):
                padded.fill(-np.inf)
            padded.reshape(-1)[is_own] = values
            values = padded
        array = values.reshape(shape if heads else (len(tables), rows, width))
        return array.swapaxes(1, 2) if self._has_keys(name) else array, is_own

    def unpack_all(self, names: Sequence[str], tables: Sequence[Floats], lengths: Sequence[int]) -> dict[str, Batch]:
        return {name: self.unpack(name, values, lengths) for name, values in zip(names, tables, strict=True)}

    def pack(self, name: str, values: ArrayLike, shape: tuple[int, ...], what: str) -> Floats:
        """The reverse of `unpack`, for an array that has to have some shape."""
        array = shaped(values, shape, what)
        return flat(array.swapaxes(-3, -2) if self._has_keys(name) else array)

    def pack_each(self, name: str, batch: Batch, lengths: Sequence[int], what: str) -> list[Floats]:
        """A flat table for each prompt of a batch."""
        each = zip(prompts_of(batch, len(lengths), f"the {what} for {name}"), lengths, strict=True)
        what = f"each prompt's {what} for {name}"
        return [self.pack(name, own, self.shape(name, length), what) for own, length in each]


def _is_short_name(name: object) -> bool:
    return isinstance(name, tuple) and len(name) > 1 and isinstance(name[1], int | np.integer)
