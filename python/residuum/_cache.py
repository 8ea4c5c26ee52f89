"""A run's activations, by site."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._arrays import Batch, Doubles, Floats
from ._native import InputError
from ._sites import Name, Sites
from ._stream import Norm, Stream


class Cache(Stream):
    """Activations by site: `cache["z", 9]`, `cache["pattern", -1]` or `cache["blocks.9.attn.hook_z"]`.

    Arrays have TransformerLens's shapes. For prompts of different lengths, each site has a list of arrays.
    """

    def __init__(self, sites: Sites, arrays: dict[str, Batch], prompts: list[list[int]] | None = None) -> None:
        self._sites = sites
        self._arrays = arrays
        self._prompts = prompts

    def __getitem__(self, name: Name) -> Batch:
        if (full := self._sites.spelled_out(name)) in self._sites.derived:
            return self._of_norm(full)
        try:
            full = self._sites.find(name)
        except InputError as error:
            raise KeyError(str(error)) from None
        return self._read(full)

    @property
    def _derived(self) -> dict[str, str]:
        """Each norm's scale that can be worked out from these activations, with the site of that norm's input."""
        kept = set(self)
        return {name: own for name, inputs in self._sites.derived.items() for own in inputs[::-1] if own in kept}

    def _of_norm(self, name: str) -> Batch:
        if (source := self._derived.get(name)) is None:
            raise KeyError(f"{name} comes from the activations at {self._sites.derived[name][0]}, which are not here")
        *block, module, kind = name.split(".")
        norm = Norm(self._sites, module, int(block[1]) if block else 0)
        read = norm.scale if kind == "hook_scale" else norm.normalized
        batch = self._read(source)
        return list(map(read, batch)) if isinstance(batch, list) else read(batch)

    def _read(self, name: str) -> Batch:
        if name not in self._arrays:
            raise KeyError(f"{name} was not kept; ask for it in `names_filter`")
        return self._arrays[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, name: Any) -> bool:
        return isinstance(name, str | tuple) and self._sites.spelled_out(name) in {*self, *self._derived}

    def __repr__(self) -> str:
        return f"<residuum.{type(self).__name__} of {len(self)} sites>"

    def stack_activation(self, activation_name: str) -> Floats:
        """One kind of site in every layer, with the layer first: `cache.stack_activation("pattern")`."""
        return np.stack([self._array(name) for name in self._sites.select(activation_name)])


class SiteGradients(Cache):
    """A gradient with respect to each site, in the site's shape."""

    @property
    def _derived(self) -> dict[str, str]:
        return {}


class Gradients(SiteGradients):
    """A metric's gradient with respect to each site, in the site's shape."""

    def __init__(self, sites: Sites, arrays: dict[str, Batch], metric: Doubles) -> None:
        super().__init__(sites, arrays)
        self.metric = metric
        """The metric on each prompt."""
