"""What every method returns: arrays as attributes, a data frame, and a page."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, Literal, get_args, get_type_hints

import numpy as np

from . import _native
from ._arrays import ArrayLike, Doubles, Flags, Floats, Ints, to_numpy
from ._changes import Change, add
from ._grammar import Where
from ._native import InputError
from ._paths import Path, to_write
from ._snapshot import Snapshot

if TYPE_CHECKING:
    import pandas

_DTYPES = {Doubles: np.float64, Floats: np.float32, Ints: np.int64, Flags: np.bool_}
_annotations: Callable[[type], dict[str, Any]] = cache(get_type_hints)


def _as_array(value: Any) -> Any:
    """Nested lists of numbers as an array, and anything else as it is."""
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    if first is value or not (first is None or isinstance(first, int | float)):
        return value
    try:
        array = np.array(value)
        # In the library's JSON, `null` is how NaN is written.
        return array.astype(np.float64) if array.dtype == object else array
    except (TypeError, ValueError):
        return value


def _converted(value: Any, annotation: Any) -> Any:
    if value is None:
        return np.nan if annotation is float else None
    dtype = next((_DTYPES[kind] for kind in (annotation, *get_args(annotation)) if kind in _DTYPES), None)
    if dtype is not None:
        return np.asarray(value, dtype)
    return _as_array(value) if annotation is None else value


class Result:
    """A method's result. It prints as the command's output, and draws its page in a notebook.

    Its attributes are the keys of the command's JSON, with arrays for nested lists of numbers, and the columns of its
    main table. `dir` lists them.
    """

    warnings: list[str]
    """What was warned of while it was computed."""
    settings: dict[str, Any]
    """Every parameter's value, under the name of its flag."""
    axes: list[str]
    """The names of the main figures' axes."""
    ticks: dict[str, list[Any]]
    """By name, what lies along each axis."""
    str_tokens: list[str | None] | None

    def __init__(self, found: _native.Found, handle: _native.Handle | None = None) -> None:
        self._found: _native.Found | Snapshot = found
        self._handle = handle

    def __getstate__(self) -> dict[str, Any]:
        found = self._found if isinstance(self._found, Snapshot) else Snapshot(self._found)
        return {name: value for name, value in vars(self).items() if name[0] != "_"} | {
            "_found": found,
            "_handle": None,
        }

    def _read(self, name: str) -> Any:
        read = self._found.read(name)
        if isinstance(read, tuple):
            shape, values = read
            array = np.asarray(values).reshape(shape)
            return array if shape else array.item()
        return None if read is None else json.loads(read)

    def __getattr__(self, name: str) -> Any:
        annotations = _annotations(type(self))
        if name.startswith("_") or name not in annotations and name not in self._found.names():
            raise AttributeError(f"this result has no attribute {name!r}", name=name, obj=self)
        value = vars(self)[name] = _converted(self._read(name), annotations.get(name))
        return value

    def __dir__(self) -> Iterable[str]:
        return {*super().__dir__(), *_annotations(type(self)), *self._found.names()}

    @property
    def _held(self) -> _native.Held:
        """What the method made, for another to take."""
        if (held := self._found.product()) is None:
            raise InputError("this result holds nothing that another call can take")
        return held

    def to_dict(self) -> dict[str, Any]:
        """What the command prints under `--json`."""
        whole: dict[str, Any] = json.loads(self._found.json())
        return whole

    def to_pandas(self) -> "pandas.DataFrame":
        """The main figures, one to a row, with a column for each axis. This needs pandas."""
        if not (frames := self.to_frames()):
            raise InputError("this result has no figures")
        return frames[0]

    def to_frames(self) -> "list[pandas.DataFrame]":
        """Every table of the result, from the main one on."""
        import pandas

        return [pandas.DataFrame(dict(columns)) for columns in self._found.tables()]

    def save(self, path: Path) -> None:
        """Write what the command writes under `--out`, if it has such a file."""
        self._found.save("out", to_write(path))

    def save_html(self, path: Path) -> None:
        """Write the page as one self-contained file."""
        self._found.save("html", to_write(path))

    def save_svg(self, path: Path) -> None:
        """Write the page's maps, charts and circuits, one below another."""
        self._found.save("svg", to_write(path))

    def save_csv(self, path: Path) -> None:
        """Write every table as the command's `--csv` does, so that text stays text in a spreadsheet."""
        self._found.save("csv", to_write(path))

    def _repr_html_(self) -> str:
        return self._found.embedded()

    def __repr__(self) -> str:
        return self._found.text().rstrip()


class Measured(Result):
    """The result of running a task under some changes."""

    seconds: float
    fast: dict[str, Any] | None
    """Under `fast=True`: how many cells were `approximated`, and how far off those that were checked were."""

    def _of_prompts(self, key: str) -> Doubles | None:
        each = self._read("per_prompt")
        return each and np.array(each[key], np.float64)

    @cached_property
    def per_prompt(self) -> Doubles | None:
        """Under `per_prompt=True`: the metric on each prompt."""
        return self._of_prompts("metric")

    @cached_property
    def baseline_per_prompt(self) -> Doubles | None:
        """The same with nothing changed."""
        return self._of_prompts("baseline")


class Sweep(Measured):
    """A metric with each head, layer or neuron changed in turn. Every array has the shape of `metric`."""

    metric: Doubles
    """The mean over the prompts: `[layer, head]` for heads, and with `at="each"` a last axis of positions."""
    error: Doubles
    """Its standard error over the prompts, or NaN."""
    effect: Doubles
    """`metric` less `baseline`."""
    effect_error: Doubles
    baseline: float
    """The metric with nothing changed: on the corrupt prompts for `source="clean"`, and otherwise on the clean ones."""
    baseline_error: float
    rows: int
    """How many rows were computed again."""

    @cached_property
    def measured(self) -> Flags:
        """False where a figure is only an estimate."""
        measured = self._read("measured")
        return np.full(self.metric.shape, not self.estimate) if measured is None else measured


class Evaluation(Result):
    """How well a model does a task."""

    metric: float
    error: float
    accuracy: float | None
    per_prompt: Doubles
    """The metric on each prompt."""
    groups: dict[str, dict[str, float | None]]
    """`metric`, `error` and `accuracy` for each of the task's groups."""

    @property
    def metric_name(self) -> str:
        """The metric that was asked for, or else chosen."""
        return str(self.settings["metric"])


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
    sources: list[dict[str, Any]]
    """For each head that was asked for: its `effects` and its `attention`, by position."""
    neurons: list[dict[str, Any]]
    """For each layer that was asked for: its neurons' `effects` and `activations`."""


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
    heads: list[str]
    pattern: Floats
    """`[head, query, key]`"""


class AttentionShares(Result):
    """Each head's attention from some positions to others."""

    attention: Doubles
    """`[layer, head]`, as a mean over the prompts."""
    error: Doubles


class Direction(Result):
    """A difference of means in each layer, to steer with.  `save` writes it for a change's `file`."""

    direction: Floats
    """`[layer, width]`"""
    error: Floats | None
    norm: Doubles
    site_norm: Doubles
    """The mean length of the site's own values, which shows how large a factor is."""
    sites: list[str]

    def add(self, layer: int, by: float = 1.0, at: Where = "all") -> Change:
        """The change that adds one layer's vector there: `model.under(direction.add(6, by=4)).generate(prompt)`."""
        if not self.direction[layer].any():
            raise InputError(f"the direction has a length of 0 in layer {layer}, so nothing would change")
        return add(self.sites[layer], self.direction[layer] * by, at=at)


class Circuit(Measured):
    """Some heads or edges, and how well they do a task while all the others are patched."""

    members: list[str]
    """Heads such as `"9.6"`, or edges such as `"a9.h6->logits"`, the most important first."""
    heads: list[str]
    """Each head that is in it, or that an edge of it touches."""
    scores: Doubles
    """What the members were ranked by: estimates, unless ACDC made them."""
    effects: list[dict[str, Any]] | None
    """After `discover`: each member's `name`, and the `exact` change in the metric when it alone is patched."""
    faithfulness: float
    whole: dict[str, Any]
    """The figures behind `faithfulness`, on all the prompts, each with its `mean` and its `error`."""
    unseen: dict[str, Any] | None
    """The same on the prompts that the search did not see."""
    held_out: list[int] | None
    """The indices of those prompts."""
    judgement: dict[str, Any] | None
    """`completeness`, `necessity`, and the `curve` of faithfulness against size."""
    strongest_edges: list[dict[str, Any]]
    """Under `show_edges`: each edge's `name`, and its `exact` effect."""
    cpr: float
    """Under `mib`, with `cmd` and their `curve`. The `members` are then all the edges, with MIB's sign on `scores`."""
    cmd: float
    curve: list[dict[str, Any]] | None

    def save(self, path: Path, format: Literal["residuum", "eap", "dot"] = "residuum") -> None:
        """Write a file for `judge`, the EAP-IG library's graph JSON, or Graphviz's."""
        if format not in ("residuum", "eap", "dot"):
            raise InputError(f"`format` is 'residuum', 'eap' or 'dot', not {format!r}")
        self._found.save("out" if format == "residuum" else format, to_write(path))


class Graph(Result):
    """An attribution graph, after pruning. In a notebook it is a page on which to explore it.

    `to_pandas()` has a row for each node, with its kind, layer, position and token.
    """

    tokens: Ints
    """The prompt, which begins with a special token."""
    nodes: list[str]
    """Each node's id. A feature's is its layer, its index and its position, as in `"8_430_10"`."""
    activation: Floats
    """A feature's activation, or a logit's probability. It is 0 for the other nodes."""
    influence: Doubles
    """Each node's influence on the logits, through all its paths."""
    source: Ints
    """For each link, the index in `nodes` of the one that writes."""
    target: Ints
    """For each link, that of the one that reads."""
    weight: Floats
    """What each link adds to its target's value."""
    replacement: float
    """The tokens' influence, over that of tokens and errors together."""
    completeness: float
    """The share of a node's incoming weight that is not from errors, averaged by influence."""
    coverage: float
    """The share of the logits' incoming weight that is from nodes, and not from features that were left out."""
    correlation: float | None
    """Between what the graph predicts for ablating its strongest features and what the model does."""

    def save(self, path: Path, *, scan: str | None = None) -> None:
        """Write the JSON that circuit-tracer's viewer opens. For Neuronpedia, `scan` must be one of its model ids."""
        held = self._held
        assert self._handle
        _native.save_graph(self._handle, held, to_write(path), scan)


class Edit(Result):
    """Some facts, or a neuron's value, as a change to the weights. `Model.with_edit` applies it."""

    before: dict[str, Any]
    """`efficacy`, `paraphrase` and `neighborhood` as shares of the prompts, `fluency`, and `perplexity`."""
    after: dict[str, Any]

    def save(self, path: Path) -> None:
        """Write the edit alone, for `Model.with_edit` or the command line's `--edit`."""
        self._found.save("save", to_write(path))


class SaeQuality(Result):
    """How well an autoencoder rebuilds its site on some text."""

    positions: int
    l0: float
    """The mean number of active features."""
    dead: int
    variance_explained: float
    loss: float
    """The model's loss with the reconstruction in place of the site."""
    clean_loss: float
    zero_loss: float
    loss_recovered: float


class Feature(Result):
    """What some features promote, and what triggers them."""

    features: list[dict[str, Any]]
    """For each: the `top` and the `bottom` of what it `promotes`, and the `contexts` of its `triggers`."""


class FeatureSweep(Measured):
    """A metric with each of some features changed in turn. Its `per_prompt` is `[feature, prompt]`."""

    features: Ints
    metric: Doubles
    effect: Doubles
    """`metric` less `spliced`."""
    baseline: float
    spliced: float
    """The metric with the autoencoder in place and nothing changed."""
    together: float
    """The metric with all those features changed."""


def heat_map(
    values: ArrayLike, axes: Sequence[str] | Mapping[str, Iterable[Any] | None] = ("layer", "head"), title: str = ""
) -> Result:
    """Draw an array of your own. `axes` names its axes, and as a dict it also gives their ticks.

    >>> residuum.heat_map(norms, {"layer": None, "token": model.to_str_tokens(prompt)})
    """
    array = to_numpy(values).astype(np.float64, casting="same_kind")
    if array.ndim != len(axes) or not array.size:
        raise InputError(f"the axes are {list(axes)}, and the array has the shape {array.shape}")
    if "value" in axes or len(set(axes)) != len(axes):
        raise InputError(f"each axis needs a name of its own, and 'value' names the figures; these are {list(axes)}")
    described = []
    for name, size in zip(axes, array.shape, strict=True):
        given = axes[name] if isinstance(axes, Mapping) else None
        ticks = None if given is None else [str(tick) for tick in given]
        if ticks is not None and len(ticks) != size:
            raise InputError(f"the axis {name!r} has {size} cells and {len(ticks)} ticks")
        described.append((name, size, ticks))
    return Result(_native.heat_map({"axes": described, "values": array.ravel().tolist(), "title": title}))
