"""The methods that read a model and patch nothing."""

from typing import Any, Unpack

from . import _grammar, _native
from ._arrays import Doubles, Floats, Ints
from ._cache import Gradients
from ._changes import Change, add
from ._grammar import Heads, Where, where
from ._paths import Path, to_write
from ._results import Result
from ._run import cached_sites
from ._sites import Filter
from ._task import Prompting, Scoring, Task, records
from ._tokens import Prompts, Tokens, one_prompt


class Evaluation(Result):
    """How well a model does a task."""

    metric_name: str
    metric: float
    error: float
    accuracy: float | None
    per_prompt: Doubles
    groups: dict[str, dict[str, float | None]]
    """`metric`, `error` and `accuracy` for each of the task's groups."""


class Attribution(Result):
    """A logit difference, split among the terms of the residual stream. Each figure is a mean over the prompts."""

    total: float
    embed: float
    heads: Doubles
    """`[layer, head]`"""
    mlps: Doubles
    """`[layer]`"""
    bias: float
    changes: float
    """What the changes of `Model.under` write straight into the stream."""
    error: dict[str, Any] | None
    """The standard errors, under the same names."""
    sources: Doubles
    """`[head, position]`, for the heads that were asked for."""
    neurons: Doubles
    """`[layer, neuron]`, for the layers that were asked for."""


class Lens(Result):
    """The prediction after each layer, at each position."""

    tokens: Ints
    top_tokens: Ints
    """`[layer, position, rank]`"""
    logits: Floats
    """The logits of those tokens."""
    probability: Doubles


class Tracked(Result):
    """One token through the layers. Each array is `[layer, position]`, as a mean over the prompts."""

    rank: Doubles
    """From 1."""
    rank_error: Doubles
    probability: Doubles
    probability_error: Doubles


class Attention(Result):
    """Some heads' attention patterns on one prompt."""

    tokens: Ints
    heads: list[list[int]]
    pattern: Floats
    """`[head, query, key]`"""

    def __init__(self, report: _native.Report, weights: Floats) -> None:
        super().__init__(report)
        self.pattern = weights.reshape(len(self.heads), self.tokens.size, self.tokens.size)


class AttentionShares(Result):
    """Each head's attention from some positions to others."""

    attention: Doubles
    """`[layer, head]`, as a mean over the prompts."""
    error: Doubles


class Direction(Result):
    """A difference of means in each layer, to steer with."""

    direction: Floats
    """`[layer, width]`"""
    error: Floats | None
    norm: Doubles
    site_norm: Doubles
    """The mean length of the site's own values, which shows how large a factor is."""
    sites: list[str]

    def __init__(self, report: _native.Report, held: _native.HeldDirection, model_name: str) -> None:
        super().__init__(report)
        self._held = held
        self._model_name = model_name

    def add(self, layer: int, by: float = 1.0, at: Where = "all") -> Change:
        """The change that adds one layer's vector there: `model.under(direction.add(6, by=4)).generate(prompt)`."""
        if not self.direction[layer].any():
            raise _native.InputError(f"the direction has a length of 0 in layer {layer}, so nothing would change")
        return add(self.sites[layer], self.direction[layer] * by, at=at)

    def save(self, path: Path) -> None:
        """Write it for a change such as `"add resid 6 file=PATH"`."""
        self._held.save(to_write(path), self._model_name)


class Reading(Tokens):
    """Evaluation, attribution, the lens, attention, gradients and directions."""

    def evaluate(self, task: Task, **settings: Unpack[Scoring]) -> Evaluation:
        """Measure a task with nothing changed. The default metric is the first that the task allows."""
        options = self._options(settings, Scoring, task=records(task))
        return Evaluation(_native.evaluate(self._without_hooks(), options))

    def attribute(
        self, task: Task, *, sources: Heads | None = None, neurons: Where | None = None, **settings: Unpack[Prompting]
    ) -> Attribution:
        """Split the answer's logit, less the foil's, among the embedding, the heads and the MLPs.

        The heads in `sources` are also split by the position that they read, and the layers in `neurons` by neuron.
        """
        options = self._options(
            settings,
            Prompting,
            task=records(task),
            sources=None if sources is None else _grammar.heads(sources),
            neurons=None if neurons is None else where(neurons),
        )
        return Attribution(_native.attribute(self._without_hooks(), options))

    def lens(self, prompt: Prompts, top: int = 5, **settings: Unpack[Prompting]) -> Lens:
        """The logit lens: the `top` tokens that one prompt's stream gives after each layer. See also `track`."""
        options = self._options(settings, Prompting, task=one_prompt(prompt), top=top)
        return Lens(_native.lens(self._without_hooks(), options))

    def track(
        self, task: Task, token: str | int | None = None, *, at: Where = -1, **settings: Unpack[Prompting]
    ) -> Tracked:
        """The rank and the probability of a token under the logit lens. By default it is each prompt's answer."""
        id = self.to_single_token(token) if isinstance(token, str) else token
        options = self._options(settings, Prompting, task=records(task), token=id, at=where(at))
        return Tracked(_native.track(self._without_hooks(), options))

    def attention(self, prompt: Prompts, heads: Heads = "all", **settings: Unpack[Prompting]) -> Attention:
        """Some heads' patterns on one prompt, with a page on which to browse them."""
        options = self._options(settings, Prompting, task=one_prompt(prompt), heads=_grammar.heads(heads))
        return Attention(*_native.attention(self._without_hooks(), options))

    def attention_between(self, task: Task, from_: Where, to: Where, **settings: Unpack[Prompting]) -> AttentionShares:
        """Each head's attention from some positions to others: `model.attention_between("@ioi", -1, "IO")`."""
        options = self._options(settings, Prompting, task=records(task), queries=where(from_), attended=where(to))
        return AttentionShares(_native.attention_between(self._without_hooks(), options))

    def gradients(self, task: Task, names_filter: Filter | None = None, **settings: Unpack[Scoring]) -> Gradients:
        """The gradient of a metric on each clean prompt, at some sites. `Trace.backward` starts from anything else."""
        names = cached_sites(self._sites, names_filter)
        options = self._options(settings, Scoring, task=records(task), sites=names)
        lengths, metric, tables = _native.gradients(self._without_hooks(), options)
        return Gradients(self._sites, self._sites.unpack_all(names, tables, lengths), metric)

    def direction(
        self, positive: Task, negative: Task, site: str = "resid", *, at: Where = -1, **settings: Unpack[Prompting]
    ) -> Direction:
        """A site's mean over some prompts less its mean over others, in each layer."""
        sets = {"positive": records(positive), "negative": records(negative)}
        options = self._options(settings, Prompting, **sets, site=site, at=where(at))
        return Direction(*_native.direction(self._without_hooks(), options), self.cfg.model_name)
