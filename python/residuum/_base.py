"""What every part of `Model` has: the library's model, its sizes and its hooks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from . import _native
from ._missing import NamesOurs
from ._native import InputError
from ._sites import Sites


@dataclass(frozen=True)
class Config:
    """A model's sizes, under TransformerLens's names. Where the layers differ, each is the largest."""

    model_name: str
    n_layers: int
    n_heads: int
    n_key_value_heads: int
    d_head: int
    d_model: int
    d_mlp: int
    """In a mixture of experts, the neurons of all the experts."""
    d_vocab: int
    n_ctx: int
    num_experts: int
    attn_only: bool
    parallel_attn_mlp: bool
    default_prepend_bos: bool
    """What `prepend_bos` means where it is not given. `Model.load` sets it."""


@dataclass
class SetHook:
    """A hook on a model, and on those that were made from it since. It ends on all of them with its `with` block."""

    name: str
    function: Callable[..., Any]
    is_backward: bool = False
    has_ended: bool = False


class Base(NamesOurs):
    """The state that the parts of `Model` share."""

    def __init__(self, handle: _native.Handle, cfg: Config) -> None:
        self.cfg = cfg
        self._handle = handle
        self._sites = Sites(handle, cfg.n_layers)
        self._set_hooks: list[SetHook] = []
        self._is_folded = False

    @property
    def _hooks(self) -> list[tuple[str, Callable[..., Any]]]:
        return self._hooks_going(backward=False)

    def _hooks_going(self, backward: bool) -> list[tuple[str, Callable[..., Any]]]:
        return [(it.name, it.function) for it in self._set_hooks if not it.has_ended and it.is_backward == backward]

    def _sharing_weights(self, handle: _native.Handle) -> Self:
        """A model that was made from this one. It starts with this one's hooks."""
        model = type(self)(handle, self.cfg)
        model._set_hooks, model._is_folded = self._set_hooks, self._is_folded
        return model

    def _without_hooks(self) -> _native.Handle:
        """The model, for a call that cannot run Python's hooks. Leaving them out silently would give wrong figures."""
        if hooks := self._hooks + self._hooks_going(backward=True):
            raise InputError(
                f"a hook is set at {hooks[0][0]}, and hooks hold only in forward passes and `generate`; "
                "remove it with `reset_hooks`, or use `under` for a change that holds in every call"
            )
        return self._handle
