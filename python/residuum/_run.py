"""One batch through the library's forward pass, with its results in TransformerLens's shapes."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from . import _native
from ._arrays import Batch, batch_of
from ._hooks import Hook, dispatch
from ._native import InputError
from ._progress import warn
from ._sites import Filter, Sites

ReturnType: TypeAlias = Literal["logits", "last", "loss", "both"] | None
"""`"logits"` is `[batch, position, d_vocab]`. `"last"` is `[batch, d_vocab]`, and spares the other positions' work."""


Start: TypeAlias = list[int] | _native.Recorded
"""A prompt's tokens, or its trace."""


def cached_sites(sites: Sites, names_filter: Filter | None) -> list[str]:
    if names_filter is not None:
        if not (names := sites.select(names_filter, to_read=True)) and callable(names_filter):
            warn("`names_filter` lets no site through; see `model.hook_names`")
        return names
    # As in TransformerLens, the heads' outputs have to be asked for. They are larger than all the rest.
    return [name for name in sites.names if not name.endswith("hook_result")]


def run(
    handle: _native.Handle,
    sites: Sites,
    starts: Sequence[Start],
    lengths: list[int],
    return_type: ReturnType,
    *,
    templates: list[list[int]],
    variants: Sequence[list[dict[str, Any]]] = ([],),
    hooks: Sequence[tuple[str, Hook]] = (),
    reads: Sequence[str] = (),
    loss_per_token: bool = False,
) -> tuple[Any, dict[str, Batch]]:
    """What `return_type` asks for, and the values of each site in `reads`.

    Each variant is a list of changes. The batch is every prompt under the first, then under the second, and so on.
    `templates` has the positions in each prompt that a chat template wrote, which no loss counts.
    """
    if return_type not in ("logits", "last", "loss", "both", None):
        raise InputError(f"`return_type` is 'logits', 'last', 'loss', 'both' or None, not {return_type!r}")
    lengths = lengths * len(variants)
    options = {
        "reads": list(reads),
        "all_logits": return_type in ("logits", "both"),
        "last_logits": return_type == "last",
        "losses": return_type in ("loss", "both"),
        **dispatch(list(hooks), sites, lengths),
    }
    if options["losses"]:
        each = zip(lengths, templates * len(variants), strict=True)
        is_own = np.concatenate([np.isin(np.arange(1, length), template, invert=True) for length, template in each])
        if not is_own.any():
            raise InputError("the loss needs a prompt of at least two tokens")
    logits, losses, tables = _native.run(handle, list(starts), list(variants), options)

    outputs = []
    if options["last_logits"]:
        outputs.append(logits.reshape(len(lengths), -1))
    if options["all_logits"]:
        outputs.append(batch_of(logits, [(length, logits.size // sum(lengths)) for length in lengths]))
    if options["losses"]:
        losses[~is_own] = np.nan
        shapes = [(length - 1,) for length in lengths]
        outputs.append(batch_of(losses, shapes) if loss_per_token else losses[is_own].mean())
    output = tuple(outputs) if return_type == "both" else next(iter(outputs), None)
    return output, sites.unpack_all(reads, tables, lengths)
