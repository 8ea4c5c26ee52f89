"""Hooks: Python functions that see a site's values during a pass, and may change them."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ._arrays import Floats, shaped
from ._progress import warn
from ._sites import Filter, Sites

Hook: TypeAlias = Callable[..., Any]
"""`function(values, hook)`. It returns new values of the same shape, or changes them in place and returns `None`."""

Hooks: TypeAlias = Iterable[tuple[Filter, Hook]]


@dataclass
class HookPoint:
    """What a hook is told of its site."""

    name: str
    ctx: dict[Any, Any] = field(default_factory=dict)
    """For the hook's own use, during one call."""
    lengths: list[int] = field(default_factory=list)
    """Each prompt's own positions in the values. Shorter ones are padded on the right, or in `generate` on the left."""

    def layer(self) -> int:
        """The site's layer."""
        if not self.name.startswith("blocks."):
            raise ValueError(f"{self.name} lies in no layer")
        return int(self.name.split(".")[1])


def by_site(hooks: Hooks, sites: Sites) -> list[tuple[str, Hook]]:
    pairs = []
    for hook in hooks:
        if not isinstance(hook, tuple | list) or len(hook) != 2:
            raise TypeError(f"hooks are a list of pairs, as in [('blocks.9.attn.hook_z', function)], not of {hook!r}")
        wanted, function = hook
        if not callable(function):
            raise TypeError(f"the hook for {wanted!r} is {function!r}, which is not a function")
        if not (names := sites.select(wanted)):
            warn("a hook's filter lets no site through, so the hook is never called; see `model.hook_names`")
        pairs += [(name, function) for name in names]
    return pairs


def positional(function: Hook) -> Hook:
    """The function, to be called with the values and the hook point."""
    # TransformerLens passes `hook` by name, which `functools.partial` relies on.
    try:
        inspect.signature(function).bind(None, hook=None)
    except (TypeError, ValueError):
        return function
    return lambda values, point: function(values, hook=point)


def dispatch(hooks: list[tuple[str, Hook]], sites: Sites, own_lengths: list[int] | None) -> dict[str, Any]:
    """The hooked sites, and the one function that the library calls at each."""
    functions: dict[str, list[Hook]] = {}
    for name, function in hooks:
        functions.setdefault(name, []).append(positional(function))
    points = {name: HookPoint(name) for name in functions}

    def hook(name: str, flat: Floats, tables: list[tuple[int, int]]) -> Floats:
        points[name].lengths = own_lengths or [rows for rows, _ in tables]
        values, is_own = sites.aligned(name, flat, tables)
        shape = values.shape
        masked = sites.later_keys(name, shape)
        before = None if masked is None else values[..., masked]
        for function in functions[name]:
            returned = function(values, points[name])
            if returned is not None:
                # The next hook may write to this, and it may be another run's cache.
                values = shaped(returned, shape, f"what the hook at {name} returns").copy()
        if masked is not None:
            # The pass ignores what is written there, so a cache must not show it.
            values[..., masked] = before
        packed = sites.pack(name, values, shape, f"what the hook at {name} leaves")
        return packed if is_own is None else packed[is_own]

    return {"hooked": list(functions), "hook": hook}
