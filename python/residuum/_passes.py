"""Forward passes, under TransformerLens's names."""

import copy
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from . import _native
from ._arrays import ArrayLike, Floats, rows_of
from ._backward import with_backward
from ._base import SetHook
from ._cache import Cache
from ._hooks import Hook, Hooks, by_site, dispatch
from ._missing import naming_ours
from ._native import InputError
from ._progress import warn
from ._run import ReturnType, Start, cached_sites, run
from ._sites import Filter
from ._stream import Slice, sliced
from ._task import Prompts, split
from ._tokens import Tokens, is_ids
from ._trace import Trace

# The most memory that is kept for the next call of `run_with_hooks`.
_KEPT_TRACE_BYTES = 512 << 20


class Passes(Tokens):
    """Calling the model, with a cache or with hooks, and generation."""

    # The prompts of the latest hooked run, and their traces if they were also those of the run before it.
    _latest: tuple[list[list[int]], list[_native.Recorded]] = ([], [])

    @property
    def hook_names(self) -> list[str]:
        """The name of every site, in the order of the forward pass."""
        return list(self._sites.names)

    def _run(
        self,
        input: Prompts,
        prepend_bos: bool | None,
        return_type: ReturnType,
        loss_per_token: bool,
        stop_at_layer: int | None,
        reads: Sequence[str] = (),
    ) -> tuple[Any, Cache]:
        prompts, templates = self._encoded(input, prepend_bos)
        hooks, backward = self._hooks, self._hooks_going(backward=True)
        stop: list[str] = []
        if stop_at_layer is not None:
            stop, earlier = self._stopping_at(stop_at_layer)
            hooks, reads = [hook for hook in hooks if hook[0] in earlier], [name for name in reads if name in earlier]
            return_type = None
        lengths = [len(prompt) for prompt in prompts]
        traces = self._traces_of_repeated(prompts) if hooks and len(set(lengths)) == 1 else []
        starts: Sequence[Start] = traces or prompts
        output, arrays = run(
            self._handle,
            self._sites,
            starts,
            lengths,
            return_type,
            templates=templates,
            hooks=hooks,
            reads=list(dict.fromkeys([*reads, *stop])),
            loss_per_token=loss_per_token,
        )
        if backward and return_type:
            if len(set(lengths)) > 1 or loss_per_token or return_type == "both":
                raise InputError("backward hooks need prompts of one length, and either the logits or the mean loss")
            trace = Trace(self, prompts, templates)
            if hooks and not np.array_equal(output, trace.resume(return_type=return_type), equal_nan=True):
                raise InputError("no gradient passes through a hook that changes values; use `under` for that change")
            output = with_backward(output, return_type == "loss", trace, backward)
        return arrays[stop[0]] if stop else output, Cache(self._sites, {name: arrays[name] for name in reads}, prompts)

    def _stopping_at(self, layer: int) -> tuple[list[str], set[str]]:
        """The site of the stream that enters a layer, and the sites that come before that layer's."""
        layers, names = self.cfg.n_layers, self._sites.names
        if not -layers <= layer <= layers:
            raise InputError(f"`stop_at_layer` is from {-layers} to {layers}, and not {layer}")
        layer += layers * (layer < 0)
        first = f"blocks.{layer}.hook_resid_pre" if layer < layers else "ln_final.hook_in"
        return [first], set(names[: names.index(first)])

    def _traces_of_repeated(self, prompts: list[list[int]]) -> list[_native.Recorded]:
        """A loop over hooks runs the same prompts again and again. From its second run on, it resumes from traces."""
        latest, traces = self._latest
        size = sum(map(len, prompts)) * _native.trace_bytes(self._handle)
        if prompts != latest or size > min(_KEPT_TRACE_BYTES, _native.memory(self._handle) // 8):
            traces = []
        elif not traces:
            traces = _native.trace(self._handle, prompts)
        self._latest = (prompts, traces)
        return traces

    @naming_ours
    def __call__(
        self,
        input: Prompts,
        return_type: ReturnType = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """The logits, `[batch, position, d_vocab]`. Prompts of different lengths give a list of `[position, d_vocab]`.

        `return_type` may also be `"last"` for only the last position's, `"loss"` for the mean next-token loss, `"both"`
        for the logits and the loss, or `None`. The loss of messages counts only the turns' own tokens: under
        `loss_per_token`, those of the chat template are NaN. `stop_at_layer` gives the stream that enters that layer.
        """
        return self._run(input, prepend_bos, return_type, loss_per_token, stop_at_layer)[0]

    forward = __call__

    @naming_ours
    def run_with_cache(
        self,
        input: Prompts,
        *,
        names_filter: Filter | None = None,
        remove_batch_dim: bool = False,
        return_type: ReturnType = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        stop_at_layer: int | None = None,
        pos_slice: Slice = None,
    ) -> tuple[Any, Cache]:
        """The model's output, and the activations at every site that `names_filter` lets through.

        Without a filter, that is every site but `hook_result`. With `return_type=None` the pass stops at the last site.
        `pos_slice` keeps only some positions, or in a pattern some queries. Their axis stays.
        """
        if remove_batch_dim and len(split(input)[0]) != 1:
            raise InputError("`remove_batch_dim` needs a batch of one prompt")
        reads = cached_sites(self._sites, names_filter)
        output, cache = self._run(input, prepend_bos, return_type, loss_per_token, stop_at_layer, reads)
        if pos_slice is not None:
            kept: Slice = [int(pos_slice)] if isinstance(pos_slice, int | np.integer) else pos_slice
            for name, batch in cache._arrays.items():
                axis = self._sites.position_axis(name)
                each = [sliced(prompt, kept, axis - 1).copy() for prompt in batch]
                cache._arrays[name] = np.stack(each) if len({own.shape for own in each}) == 1 else each
            cache._prompts = None
        if remove_batch_dim:
            cache._arrays, cache.has_batch_dim = {name: batch[0] for name, batch in cache._arrays.items()}, False
        return output, cache

    @naming_ours
    def run_with_hooks(
        self,
        input: Prompts,
        fwd_hooks: Hooks = (),
        bwd_hooks: Hooks = (),
        *,
        return_type: ReturnType = "logits",
        loss_per_token: bool = False,
        prepend_bos: bool | None = None,
        stop_at_layer: int | None = None,
    ) -> Any:
        """The model's output under some hooks, each a site or a filter of sites, and `function(values, hook)`.

        A hook is called once, on your thread, with the whole batch's values. It returns an array of that shape, or
        changes the values in place and returns `None`. Those in `bwd_hooks` get gradients, once the output's
        `backward` is called.
        """
        # The hooks are set on a copy, since other threads may be running this model.
        hooked = copy.copy(self)
        hooked._set(fwd_hooks, bwd_hooks)
        output = hooked._run(input, prepend_bos, return_type, loss_per_token, stop_at_layer)[0]
        self._latest = hooked._latest
        return output

    def add_hook(self, name: Filter, hook_fn: Hook, dir: Literal["fwd", "bwd"] = "fwd") -> None:
        """Set a hook for every later pass and generation, until `reset_hooks`."""
        if dir not in ("fwd", "bwd"):
            raise InputError(f"`dir` is 'fwd' or 'bwd', not {dir!r}")
        self._set([(name, hook_fn)] * (dir == "fwd"), [(name, hook_fn)] * (dir == "bwd"))

    def _set(self, forward: Hooks, backward: Hooks) -> list[SetHook]:
        added = [SetHook(*hook) for hook in by_site(forward, self._sites)]
        added += [SetHook(*hook, is_backward=True) for hook in by_site(backward, self._sites)]
        self._set_hooks = [hook for hook in self._set_hooks if not hook.has_ended] + added
        return added

    def reset_hooks(self) -> None:
        """Remove every hook."""
        self._set_hooks = []

    @contextmanager
    def hooks(self, fwd_hooks: Hooks = (), bwd_hooks: Hooks = ()) -> Iterator[Any]:
        """Set some hooks for the forward passes and generations inside a `with` block."""
        added = self._set(fwd_hooks, bwd_hooks)
        try:
            yield self
        finally:
            for hook in added:
                hook.has_ended = True

    def trace(self, input: Prompts, prepend_bos: bool | None = None) -> Trace:
        """Run some prompts once, so that `Trace.resume` recomputes only what a change reaches."""
        self._without_hooks()
        return Trace(self, *self._encoded(input, prepend_bos))

    def unembed(self, stream: ArrayLike) -> Floats:
        """The logits of the residual stream at any layer, through the final norm: `[…, d_model]` to `[…, d_vocab]`."""
        rows, shape = rows_of(stream, self.cfg.d_model, "the stream")
        return _native.unembed(self._handle, {"rows": rows}).reshape(*shape, self.cfg.d_vocab)

    def generate(
        self,
        input: Prompts,
        max_new_tokens: int = 10,
        stop_at_eos: bool = True,
        *,
        do_sample: bool = True,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float = 1.0,
        seed: int | None = None,
        prepend_bos: bool | None = None,
        return_type: Literal["input", "str", "tokens"] = "input",
        chat: bool = False,
        system: str | None = None,
        prefill: str | None = None,
        return_cache: bool = False,
        names_filter: Filter | None = None,
        verbose: bool = True,
    ) -> Any:
        """Continue each prompt. Text gives text, and tokens give tokens, both with the prompt. Messages give the reply.

        So does text under `chat`, `system` or `prefill`, which make it a user's turn. The reply goes on from `prefill`.
        A `seed` gives the same text on every machine, and prompt `i` of a batch takes `seed + i`. A hook sees the
        prompts, and then one position a step.
        With `return_cache`, the result comes with the activations of each prompt and all its new tokens, at the sites
        of `names_filter`. `verbose` is ignored: see `set_progress`.
        """
        if return_type not in ("input", "str", "tokens"):
            raise InputError(f"`return_type` is 'input', 'str' or 'tokens', not {return_type!r}")
        if names_filter is not None and not return_cache:
            raise InputError("`names_filter` chooses the sites of the cache, so it needs `return_cache=True`")
        given, is_batch = split(input)
        chat = bool(chat) or system is not None or prefill is not None
        prompts = self._encoded(input, prepend_bos, chat, system, prefill)[0]
        texts = [prompt for prompt in given if isinstance(prompt, str) and not chat]
        for message in dict.fromkeys(slip for text in texts for slip in _native.prompt_warnings(text)):
            warn(message)
        reads = cached_sites(self._sites, names_filter) if return_cache else []
        options = {
            "max_new_tokens": max_new_tokens,
            "stop_at_eos": bool(stop_at_eos),
            "top_k": top_k,
            "top_p": top_p,
            "temperature": temperature if do_sample else 0.0,
            "seed": secrets.randbits(63) if seed is None else seed,
            "reads": reads,
            **dispatch(self._hooks, self._sites, None),
        }
        continuations, tables = _native.generate(self._handle, prompts, options)
        wholes = [prompt + new for prompt, (new, _) in zip(prompts, continuations, strict=True)]

        if return_type == "tokens" or return_type == "input" and is_ids(given[0]):
            output = self.to_tokens(wholes, prepend_bos=False)
        else:
            output = []
            for original, prompt, whole, (_, has_ended) in zip(given, prompts, wholes, continuations, strict=True):
                # A token's text can depend on those before it, so the new ones are not decoded alone.
                before, after = self.to_string([prompt, whole[:-1] if has_ended else whole])
                start = original if isinstance(original, str) and not chat else ""
                output.append(after if is_ids(original) else start + after[len(before) :])
            output = output if is_batch else output[0]
        if not return_cache:
            return output
        return output, Cache(self._sites, self._sites.unpack_all(reads, tables, list(map(len, wholes))), wholes)
