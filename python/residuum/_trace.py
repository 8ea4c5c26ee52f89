"""A recorded pass, to resume under changes or to take gradients of."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from . import _native
from ._arrays import ArrayLike, Batch, Floats, flat, floats, prompts_of, read_only, shaped
from ._base import Base
from ._cache import Cache, SiteGradients
from ._changes import Changes, as_options
from ._hooks import Hooks, by_site
from ._native import InputError
from ._run import ReturnType, cached_sites, run
from ._sites import Filter, Name


class Trace(Cache):
    """A recorded pass over some prompts. See `Model.trace`.

    It is read as a cache is, and has every site: one that it did not keep is computed when it is first asked for.
    Its arrays are read-only, since writing to them would not change what `resume` starts from.
    """

    _computes_lazily = True

    def __init__(self, model: Base, prompts: list[list[int]], templates: list[list[int]]) -> None:
        super().__init__(model._sites, {}, prompts)
        self._handle = model._handle
        self._vocab = model.cfg.d_vocab
        self._recorded = _native.trace(self._handle, prompts)
        self._lengths = [len(prompt) for prompt in prompts]
        self._templates = templates

    def __iter__(self) -> Iterator[str]:
        return iter(self._sites.names)

    def _read(self, name: str) -> Batch:
        if name not in self._arrays:
            batch = self._run([[]], None, reads=[name])[1][name]
            self._arrays[name] = list(map(read_only, batch)) if isinstance(batch, list) else read_only(batch)
        return self._arrays[name]

    def _run(
        self,
        variants: Iterable[Iterable[Changes]],
        return_type: ReturnType,
        fwd_hooks: Hooks = (),
        reads: Sequence[str] = (),
    ) -> tuple[Any, dict[str, Batch]]:
        options = [[as_options(change, self._sites, self._lengths) for change in changes] for changes in variants]
        hooks = by_site(fwd_hooks, self._sites)
        return run(
            self._handle,
            self._sites,
            self._recorded,
            self._lengths,
            return_type,
            templates=self._templates,
            variants=options,
            hooks=hooks,
            reads=reads,
        )

    def resume(self, *changes: Changes, fwd_hooks: Hooks = (), return_type: ReturnType = "logits") -> Any:
        """Run again under some changes and hooks. Only what they reach is computed, with the bits of a full pass.

        >>> trace.resume(residuum.patch(("z", 9), corrupt_cache, head=9), "zero mlp 10 at=-1", return_type="last")
        """
        return self._run([changes], return_type, fwd_hooks)[0]

    def resume_with_cache(
        self,
        *changes: Changes,
        names_filter: Filter | None = None,
        fwd_hooks: Hooks = (),
        return_type: ReturnType = "logits",
    ) -> tuple[Any, Cache]:
        """`resume`, with the changed run's activations."""
        output, arrays = self._run([changes], return_type, fwd_hooks, cached_sites(self._sites, names_filter))
        return output, Cache(self._sites, arrays, self._prompts)

    def resume_each(self, variants: Iterable[Changes | Iterable[Changes]]) -> Floats:
        """The last token's logits under each change, or each list of changes: `[variant, batch, d_vocab]`.

        The runs share their matrix products, so this is faster than a loop over `resume`.
        """
        lists = [each if isinstance(each, Iterable) and not isinstance(each, str) else [each] for each in variants]
        if not lists:
            raise InputError("there are no variants to run")
        logits: Floats = self._run(lists, "last")[0]
        return logits.reshape(len(lists), len(self._lengths), -1)

    def backward(
        self, site: Name, gradient: ArrayLike, *, names_filter: Filter | None = None, frozen: bool = False
    ) -> Cache:
        """Carry a gradient back from a site to the others, as `Tensor.backward(gradient)` does.

        `gradient` has the site's shape. The site `"logits"` is the last token's, `[batch, d_vocab]`, or every token's.
        With `frozen`, attention patterns, the norms' scales and the MLPs' outputs are held constant, as in graphs.
        """
        start = None if site == "logits" else self._sites.find(site)
        if start is None:
            rows = prompts_of(gradient, len(self._lengths), "the gradient")
            values = []
            for row, length in zip(rows, self._lengths, strict=True):
                shape = (length, self._vocab) if floats(row, "the gradient").ndim == 2 else (self._vocab,)
                values.append(flat(shaped(row, shape, "each prompt's gradient")))
        else:
            values = self._sites.pack_each(start, gradient, self._lengths, "gradient")
        starts = [(recorded, {"gradient": own}) for recorded, own in zip(self._recorded, values, strict=True)]
        names = cached_sites(self._sites, names_filter)
        tables = _native.backward(self._handle, starts, {"start": start, "sites": names, "frozen": frozen})
        return SiteGradients(self._sites, self._sites.unpack_all(names, tables, self._lengths))
