"""The weights, under TransformerLens's names and in its shapes. Each is a read-only copy, made on first use."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from . import _native
from ._arrays import Floats, read_only
from ._base import Base, Config
from ._factored import FactoredMatrix


def _refuse_to_set(name: str) -> NoReturn:
    raise AttributeError(f"{name} is read-only; `under`, `with_neuron` and `with_edit` give a changed model")


class _ReadOnly:
    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            _refuse_to_set(name)
        super().__setattr__(name, value)


class _Reader(_ReadOnly):
    def __init__(self, handle: _native.Handle, cfg: Config, layer: int = 0) -> None:
        self._handle = handle
        self._cfg = cfg
        self._layer = layer

    def _read(self, read: Callable[[_native.Handle, str, int], Floats], name: str, *shape: int) -> Floats:
        try:
            return read_only(read(self._handle, name, self._layer)).reshape(shape)
        except _native.InputError as error:
            raise AttributeError(str(error)) from None

    def _matrix(self, name: str, *shape: int) -> Floats:
        """A projection with its outputs first."""
        return self._read(_native.matrix, name, *shape)

    def _bias(self, name: str, *shape: int) -> Floats:
        return self._read(_native.bias, name, *shape)


class Norm(_ReadOnly):
    """A norm's gain `w` and bias `b`, each `[d_model]`. An RMSNorm's bias is zero."""

    w: Floats
    b: Floats

    def __init__(self, handle: _native.Handle, name: str, layer: int = 0) -> None:
        try:
            vars(self).update(zip("wb", map(read_only, _native.norm(handle, name, layer)[:2]), strict=True))
        except _native.InputError as error:
            raise AttributeError(str(error)) from None


def _circuit(*factors: Floats) -> FactoredMatrix:
    """Each head gets a copy of the keys or values that it shares."""
    heads = max(factor.shape[-3] for factor in factors)
    return FactoredMatrix(*(factor.repeat(heads // factor.shape[-3], axis=-3) for factor in factors))


class _Circuits:
    """The heads' circuits, from one layer's weights or, with the layer as a first axis, from the model's."""

    W_Q: Any
    W_K: Any
    W_V: Any
    W_O: Any

    @property
    def QK(self) -> FactoredMatrix:
        """`[…, head, d_model, d_model]`, without the scores' scale or any rotary embedding."""
        return _circuit(self.W_Q, self.W_K.swapaxes(-1, -2))

    @property
    def OV(self) -> FactoredMatrix:
        """`[…, head, d_model, d_model]`"""
        return _circuit(self.W_V, self.W_O)


class Attention(_Reader, _Circuits):
    """One layer's attention. Keys and values have `cfg.n_key_value_heads` heads. A missing bias reads as zeros."""

    def _width(self, name: str) -> int:
        return _native.head_width(self._handle, name, self._layer)

    def _to_heads(self, name: str) -> Floats:
        return self._matrix(name, -1, self._width(name), self._cfg.d_model).swapaxes(1, 2)

    @cached_property
    def W_Q(self) -> Floats:
        """`[head, d_model, d_head]`"""
        return self._to_heads("Q")

    @cached_property
    def W_K(self) -> Floats:
        """`[head, d_model, d_head]`"""
        return self._to_heads("K")

    @cached_property
    def W_V(self) -> Floats:
        """`[head, d_model, d_head]`"""
        return self._to_heads("V")

    @cached_property
    def W_O(self) -> Floats:
        """`[head, d_head, d_model]`"""
        return self._matrix("O", self._cfg.d_model, -1, self._width("O")).transpose(1, 2, 0)

    @cached_property
    def b_Q(self) -> Floats:
        """`[head, d_head]`"""
        return self._bias("Q", -1, self._width("Q"))

    @cached_property
    def b_K(self) -> Floats:
        """`[head, d_head]`"""
        return self._bias("K", -1, self._width("K"))

    @cached_property
    def b_V(self) -> Floats:
        """`[head, d_head]`"""
        return self._bias("V", -1, self._width("V"))

    @cached_property
    def b_O(self) -> Floats:
        """`[d_model]`"""
        return self._bias("O", -1)


class Mlp(_Reader):
    """One layer's MLP. A missing bias reads as zeros."""

    @cached_property
    def W_in(self) -> Floats:
        """`[d_model, d_mlp]`. In a gated MLP it gives `hook_pre_linear`."""
        return self._matrix("in", -1, self._cfg.d_model).T

    @cached_property
    def W_gate(self) -> Floats:
        """`[d_model, d_mlp]`, in a gated MLP. It gives `hook_pre`."""
        return self._matrix("gate", -1, self._cfg.d_model).T

    @cached_property
    def W_out(self) -> Floats:
        """`[d_mlp, d_model]`"""
        return self._matrix("out", self._cfg.d_model, -1).T

    @cached_property
    def b_in(self) -> Floats:
        """`[d_mlp]`"""
        return self._bias("in", -1)

    @cached_property
    def b_out(self) -> Floats:
        """`[d_model]`"""
        return self._bias("out", -1)


class Block(_Reader):
    """One layer's weights. Reading them here copies only this layer's."""

    @cached_property
    def attn(self) -> Attention:
        return Attention(self._handle, self._cfg, self._layer)

    @cached_property
    def mlp(self) -> Mlp:
        return Mlp(self._handle, self._cfg, self._layer)

    @cached_property
    def ln1(self) -> Norm:
        return Norm(self._handle, "ln1", self._layer)

    @cached_property
    def ln2(self) -> Norm:
        return Norm(self._handle, "ln2", self._layer)


def _stacked(part: type[Attention] | type[Mlp], name: str) -> "cached_property[Floats]":
    def stack(model: "Weights") -> Floats:
        layers = [getattr(part(model._handle, model.cfg, layer), name) for layer in range(model.cfg.n_layers)]
        if not layers:
            raise AttributeError(f"this model has no layers, and so no {name}")
        if len({layer.shape for layer in layers}) > 1:
            raise AttributeError(f"{name} differs in shape from layer to layer; read it from `blocks`")
        return read_only(np.stack(layers)).view()

    stack.__doc__ = f"For each layer, {getattr(part, name).__doc__}"
    return cached_property(stack)


class Weights(Base, _Circuits):
    """The weights as the checkpoint stores them, unless `enable_compatibility_mode` has folded and centred them."""

    W_Q = _stacked(Attention, "W_Q")
    W_K = _stacked(Attention, "W_K")
    W_V = _stacked(Attention, "W_V")
    W_O = _stacked(Attention, "W_O")
    b_Q = _stacked(Attention, "b_Q")
    b_K = _stacked(Attention, "b_K")
    b_V = _stacked(Attention, "b_V")
    b_O = _stacked(Attention, "b_O")
    W_in = _stacked(Mlp, "W_in")
    W_gate = _stacked(Mlp, "W_gate")
    W_out = _stacked(Mlp, "W_out")
    b_in = _stacked(Mlp, "b_in")
    b_out = _stacked(Mlp, "b_out")

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(vars(Weights).get(name), cached_property):
            _refuse_to_set(name)
        super().__setattr__(name, value)

    def enable_compatibility_mode(self, disable_warnings: bool = False) -> None:
        """Fold the norms into the weights and centre those, as `HookedTransformer` did by default.

        Probabilities stay the same. Every later call on this model has the shifted weights, activations and logits.
        """
        if self._is_folded:
            return
        folded = self._sharing_weights(_native.folded(self._handle))
        # That drops the copies of the old weights, and any trace.
        vars(self).clear()
        vars(self).update(vars(folded), _is_folded=True)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """The layers, as in `model.blocks[9].attn.W_O`."""
        return tuple(Block(self._handle, self.cfg, layer) for layer in range(self.cfg.n_layers))

    @cached_property
    def W_E(self) -> Floats:
        """`[d_vocab, d_model]`"""
        return _Reader(self._handle, self.cfg)._matrix("E", -1, self.cfg.d_model)

    @cached_property
    def W_pos(self) -> Floats:
        """`[position, d_model]`, in a model that learns its positions."""
        return _Reader(self._handle, self.cfg)._matrix("pos", -1, self.cfg.d_model)

    @cached_property
    def W_U(self) -> Floats:
        """`[d_model, d_vocab]`"""
        return _Reader(self._handle, self.cfg)._matrix("U", -1, self.cfg.d_model).T

    @cached_property
    def b_U(self) -> Floats:
        """`[d_vocab]`"""
        return _Reader(self._handle, self.cfg)._bias("U", -1)

    @cached_property
    def ln_final(self) -> Norm:
        """The norm before the unembedding."""
        return Norm(self._handle, "ln_final")
