"""The residual stream as a sum, from a cache, under TransformerLens's names."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _native
from ._arrays import ArrayLike, Batch, Floats, floats, to_numpy
from ._missing import NamesOurs
from ._native import InputError
from ._sites import Name, Sites

Slice: TypeAlias = int | slice | tuple[int | None, ...] | Iterable[int] | None
"""An index, which drops its axis, a list of indices, a slice, or a slice's arguments as a tuple."""


def sliced(values: Floats, chosen: Slice, axis: int) -> Floats:
    if chosen is None:
        return values
    index: Any = slice(*chosen) if isinstance(chosen, tuple) else chosen
    return values[(slice(None),) * (axis % values.ndim) + (index if isinstance(index, slice) else to_numpy(index),)]


class Norm:
    """One of the model's norms: `"ln1"`, `"ln1_post"`, `"ln2"` or `"ln_final"`."""

    def __init__(self, sites: Sites, name: str, layer: int = 0) -> None:
        self.gain, self.bias, self._epsilon, self._centres = _native.norm(sites.handle, name, layer)

    def centred(self, values: Floats) -> Floats:
        return values - values.mean(-1, keepdims=True) if self._centres else values

    def scale(self, values: Floats) -> Floats:
        """What it divides by, `[…, 1]`."""
        scale: Floats = np.sqrt(np.square(self.centred(values)).mean(-1, keepdims=True) + np.float32(self._epsilon))
        return scale

    def normalized(self, values: Floats) -> Floats:
        return self.centred(values) / self.scale(values)


class Stream(Mapping[Any, Batch], NamesOurs):
    """The calls of a cache that take the stream apart. Each gives `[component, batch, position, d_model]`.

    `layer` is the one whose input is meant, and by default the stream is the final one.
    """

    _sites: Sites
    has_batch_dim = True

    def _array(self, name: Name, positions: Slice = None) -> Floats:
        if isinstance(values := self[name], list):
            raise InputError("prompts of different lengths cannot be stacked; run those of each length apart")
        return sliced(values, positions, int(self.has_batch_dim))

    def _layer(self, layer: int | None) -> int:
        layers = self._sites.layers
        if layer is not None and not -1 <= layer <= layers:
            raise InputError(f"`layer` is from 0 to {layers}, or -1 or None for the final stream, and not {layer}")
        return layers if layer is None or layer == -1 else layer

    def _entering(self, layer: int, positions: Slice) -> Floats:
        name = ("resid_pre", layer) if layer < self._sites.layers else ("resid_post", layer - 1)
        return self._array(name, positions)

    def _carried(self, values: Floats, start: int, end: int) -> Floats:
        """Some layers scale the whole stream, and so each term that is in it by then."""
        return values * np.float32(_native.carried(self._sites.handle, start, end))

    def _stacked(self, parts: dict[str, Floats], positions: Slice) -> Floats:
        return np.stack(list(parts.values())) if parts else self._entering(0, positions)[None][:0]

    def _has(self, kind: str, layer: int) -> bool:
        return f"blocks.{layer}.hook_{kind}" in self._sites.names

    def _is_sequential(self, layer: int) -> bool:
        """Whether a layer has an MLP that reads its attention's output."""
        return layer < self._sites.layers and self._has("resid_mid", layer)

    def accumulated_resid(
        self,
        layer: int | None = None,
        incl_mid: bool = False,
        apply_ln: bool = False,
        pos_slice: Slice = None,
        mlp_input: bool = False,
        return_labels: bool = False,
    ) -> Any:
        """The stream at each layer's input, and with `incl_mid` at each MLP's.

        `apply_ln` takes each through the whole final norm afresh, as the logit lens does. For an earlier `layer`, it
        is as in `apply_ln_to_stack`.
        """
        last, parts = self._layer(layer), {}
        for own in range(last + 1):
            parts[f"{own}_pre" if own < self._sites.layers else "final_post"] = self._entering(own, pos_slice)
            if (incl_mid if own < last else mlp_input) and self._is_sequential(own):
                parts[f"{own}_mid"] = self._array(("resid_mid", own), pos_slice)
        stack = self._stacked(parts, pos_slice)
        if apply_ln:
            stack = self.apply_ln_to_stack(stack, last, mlp_input, pos_slice, recompute_ln=True)
        return (stack, list(parts)) if return_labels else stack

    def decompose_resid(
        self,
        layer: int | None = None,
        mlp_input: bool = False,
        mode: Literal["all", "mlp", "attn"] = "all",
        apply_ln: bool = False,
        pos_slice: Slice = None,
        incl_embeds: bool = True,
        return_labels: bool = False,
    ) -> Any:
        """The embeddings, and what each attention and MLP adds. They sum to the stream, unless a hook wrote to it."""
        if mode not in ("all", "mlp", "attn"):
            raise InputError(f"`mode` is 'all', 'mlp' or 'attn', not {mode!r}")
        last = self._layer(layer)
        terms = [(name, f"hook_{name}", 0) for name in ("embed", "pos_embed") if incl_embeds]
        kinds = {"all": ["attn_out", "mlp_out", "ple_out"], "mlp": ["mlp_out"], "attn": ["attn_out"]}[mode]
        pairs = [(own, kind) for own in range(last) for kind in kinds]
        pairs += [(last, "attn_out")] if mlp_input and mode != "mlp" and self._is_sequential(last) else []
        terms += [(f"{own}_{kind}", f"blocks.{own}.hook_{kind}", own) for own, kind in pairs]
        terms = [term for term in terms if term[1] in self._sites.names]
        parts = {label: self._carried(self._array(name, pos_slice), own, last) for label, name, own in terms}
        stack = self._stacked(parts, pos_slice)
        if apply_ln:
            stack = self.apply_ln_to_stack(stack, last, mlp_input, pos_slice)
        return (stack, list(parts)) if return_labels else stack

    def _head_results(self, layer: int, positions: Slice) -> Floats:
        """`[head, …, d_model]`"""
        if ("result", layer) in self and not self._computes_lazily:
            results = np.moveaxis(self._array(("result", layer), positions), -2, 0)
        else:
            z = np.moveaxis(self._array(("z", layer), positions), -2, 0)
            heads, width = len(z), z.shape[-1]
            weights = _native.matrix(self._sites.handle, "O", layer).reshape(-1, heads, width).transpose(1, 2, 0)
            results = (z.reshape(heads, -1, width) @ weights).reshape(*z.shape[:-1], -1)
        if (raw := f"blocks.{layer}.ln1_post.hook_in") not in self._sites.names:
            return results
        # A norm after attention is linear once its scale is known.
        norm = Norm(self._sites, "ln1_post", layer)
        return norm.centred(results) / norm.scale(self._array(raw, positions)) * norm.gain

    _computes_lazily = False

    def stack_head_results(
        self,
        layer: int | None = -1,
        return_labels: bool = False,
        incl_remainder: bool = False,
        pos_slice: Slice = None,
        apply_ln: bool = False,
    ) -> Any:
        """What each head adds, and with `incl_remainder` all the rest of the stream."""
        last = self._layer(layer)
        parts: dict[str, Floats] = {}
        for own in range(last):
            results = self._carried(self._head_results(own, pos_slice), own, last)
            parts |= {f"L{own}H{head}": result for head, result in enumerate(results)}
        if incl_remainder:
            stream = self._array(("resid_post", last - 1), pos_slice) if last else self._entering(0, pos_slice)
            parts["remainder"] = stream - sum(parts.values())
        stack = self._stacked(parts, pos_slice)
        if apply_ln:
            stack = self.apply_ln_to_stack(stack, last, pos_slice=pos_slice)
        return (stack, list(parts)) if return_labels else stack

    def apply_ln_to_stack(
        self,
        residual_stack: ArrayLike,
        layer: int | None = None,
        mlp_input: bool = False,
        pos_slice: Slice = None,
        batch_slice: Slice = None,
        has_batch_dim: bool = True,
        recompute_ln: bool = False,
    ) -> Floats:
        """Centre some components and divide them by the scale that a layer's norm had in this run.

        The norm's gain is left out, so a product with `W_U` is a logit only after `enable_compatibility_mode`.
        `pos_slice` says which positions the stack has already, and `batch_slice` is applied to it.
        """
        stack, last = floats(residual_stack, "the stack"), self._layer(layer)
        if has_batch_dim and self.has_batch_dim:
            stack = sliced(stack, batch_slice, 1)
        name = "ln_final" if last == self._sites.layers else "ln2" if mlp_input else "ln1"
        norm = Norm(self._sites, name, last)
        if recompute_ln and name == "ln_final":
            return norm.normalized(stack) * norm.gain + norm.bias
        scale = self._array("scale" if name == "ln_final" else ("scale", last, name), pos_slice)
        return norm.centred(stack) / (sliced(scale, batch_slice, 0) if self.has_batch_dim else scale)
