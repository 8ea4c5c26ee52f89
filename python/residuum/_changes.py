"""Changes to a forward pass that need no Python function, and so hold in sweeps and resumed runs too."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypedDict, Unpack

from ._arrays import ArrayLike, flat, floats, rows_of
from ._grammar import Where, indices, where
from ._native import InputError
from ._paths import to_read
from ._sites import Name, Sites


class Part(TypedDict, total=False):
    """How much of a site is changed. By default that is all of it, at every position."""

    head: int | Iterable[int]
    neuron: int | Iterable[int]
    at: Where
    subspace: ArrayLike
    """Vectors, `[rank, width]`, in whose span alone the values change."""


@dataclass(frozen=True, eq=False)
class Change:
    """A change to one site, for `Model.under` or `Trace.resume`. `zero`, `add` and their like make one."""

    verb: str
    site: Name
    details: dict[str, Any] = field(repr=False)

    def __str__(self) -> str:
        shown = ("heads", "neurons", "keys", "by", "at")
        settings = [f"{key}={self.details[key]}" for key in shown if self.details.get(key) is not None]
        return " ".join([self.verb, str(self.site), *settings])


Changes: TypeAlias = Change | str
"""A `Change`, or text as `--do` takes it, such as `"zero head 9.9,9.6 at=-1"`."""


def _change(verb: str, site: Name, part: Part, **details: Any) -> Change:
    if unknown := part.keys() - Part.__annotations__.keys():
        raise TypeError(f"there is no keyword {unknown.pop()!r}; a change takes `head`, `neuron`, `at` and `subspace`")
    if "head" in part and "neuron" in part:
        raise InputError("give `head` or `neuron`, not both")
    details["heads"] = sorted(set(indices(part["head"]))) if "head" in part else None
    details["neurons"] = sorted(set(indices(part["neuron"]))) if "neuron" in part else None
    if "subspace" in part:
        details |= {"has_subspace": True, "subspace": rows_of(part["subspace"], None, "a subspace")[0].copy()}
    return Change(verb, site, {**details, "at": where(part.get("at"))})


def _with_vector(verb: str, site: Name, vector: ArrayLike, per_prompt: bool, part: Part) -> Change:
    vector = floats(vector, "a vector").copy()
    if per_prompt and (vector.ndim < 2 or not vector.size):
        raise InputError(
            f"under `per_prompt`, the vectors are [prompt, width], and these have the shape {vector.shape}"
        )
    return _change(verb, site, part, vector=vector, per_prompt=bool(per_prompt))


def zero(site: Name, **part: Unpack[Part]) -> Change:
    """Set the values to zero: `zero(("z", 9), head=6, at=-1)`."""
    return _change("zero", site, part)


def scale(site: Name, by: float, **part: Unpack[Part]) -> Change:
    """Multiply the values by a factor."""
    return _change("scale", site, part, by=float(by))


def add(site: Name, vector: ArrayLike, *, per_prompt: bool = False, **part: Unpack[Part]) -> Change:
    """Add a vector at each position: steering. It is as wide as the site, or as the chosen head.

    Under `per_prompt`, here and in `replace` and `project_out`, there is a vector for each prompt of a batch or a task.
    """
    return _with_vector("add", site, vector, per_prompt, part)


def replace(site: Name, vector: ArrayLike, *, per_prompt: bool = False, **part: Unpack[Part]) -> Change:
    """Set the values to one vector at each position."""
    return _with_vector("replace", site, vector, per_prompt, part)


def project_out(site: Name, direction: ArrayLike, *, per_prompt: bool = False, **part: Unpack[Part]) -> Change:
    """Remove the part along a direction. For the span of several, use `zero(site, subspace=directions)`."""
    if not floats(direction, "a direction").any():
        raise InputError("the direction has a length of 0, so there is nothing to project out")
    return _with_vector("project-out", site, direction, per_prompt, part)


def interchange(site: Name, **part: Unpack[Part]) -> Change:
    """Take each example's corrupt prompt's values, as in `interchange(("resid_pre", 8), subspace=basis, at=-1)`."""
    return _change("interchange", site, part)


def knockout(layer: int, keys: Where, **part: Unpack[Part]) -> Change:
    """Keep a layer's queries `at` some positions from attending to some keys."""
    return _change("knockout", ("attn_scores", layer), part, keys=where(keys))


def patch(site: Name, source: Mapping[Any, Any] | ArrayLike, **part: Unpack[Part]) -> Change:
    """Take the values of another run, in `Trace.resume`: from its cache or trace, or an array of the whole site.

    The prompts of a cache or a trace may have other lengths. A position from the end is then found in each on its own,
    and any other has a counterpart only in the tokens that the two start or end with in common.
    """
    return _change("patch", site, part, source=source)


def as_options(change: Changes, sites: Sites, lengths: list[int] | None = None) -> dict[str, Any]:
    """A change as the library takes it. A patch needs the `lengths` of the prompts that it is for."""
    if isinstance(change, str):
        for quoted, bare in re.findall(r"""(?:file|vectors|subspace)=(?:["'](.*?)["']|(\S+))""", change):
            to_read(quoted or bare)
        return {"text": change}
    if not isinstance(change, Change):
        raise TypeError(f"expected a change such as 'zero head 9.9' or residuum.zero(…), not {change!r}")
    site = sites.find(change.site)
    options = {"name": str(change), "verb": change.verb, "site": site, **change.details}
    if (vector := options.get("vector")) is not None:
        row = sites.shape(site, 1)[1:]
        one = (vector[0] if options["per_prompt"] else vector).squeeze()
        if one.ndim > 1 and one.shape != row:
            raise InputError(
                f"a vector for {site} is flat or has the shape {row}, and this one has {vector.shape}; "
                "for several, see `per_prompt` and `subspace`"
            )
        options["vector"] = flat(vector).reshape(len(vector), -1) if options["per_prompt"] else flat(vector)
    if change.verb != "patch":
        return options
    if lengths is None:
        raise InputError("a patch goes with `Trace.resume`; on a task, 'corrupt head 9.9' does the same")
    source = options.pop("source")
    # Only a cache knows the tokens by which prompts of other lengths are aligned.
    prompts = getattr(source, "_prompts", None) or [None] * len(lengths)
    if len(prompts) != len(lengths):
        raise InputError(
            f"the patch for {site} must have a batch axis of {len(lengths)}, and has one of {len(prompts)}"
        )
    lengths = [len(prompt) if prompt else length for prompt, length in zip(prompts, lengths, strict=True)]
    tables = sites.pack_each(site, source[site] if isinstance(source, Mapping) else source, lengths, "patch")
    return {**options, "tables": [{"values": own, "tokens": ids} for own, ids in zip(tables, prompts, strict=True)]}
