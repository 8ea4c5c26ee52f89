"""Attribution graphs."""

from typing import Unpack

from . import _native
from ._arrays import Doubles, Floats, Ints
from ._corpus import Corpus, corpus_options
from ._paths import Path, to_read, to_write
from ._results import Result
from ._task import Prompting
from ._tokens import Prompts, Tokens, one_prompt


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

    def __init__(self, report: _native.Report, held: _native.HeldGraph, handle: _native.Handle) -> None:
        super().__init__(report)
        self.source, self.target, self.weight = held.links()
        self._handle = handle
        self._held = held

    def save(self, path: Path, *, scan: str | None = None) -> None:
        """Write the JSON that circuit-tracer's viewer opens. For Neuronpedia, `scan` must be one of its model ids."""
        self._held.save(self._handle, to_write(path), scan)


class Graphs(Tokens):
    """`graph`."""

    def graph(
        self,
        prompt: Prompts,
        transcoders: Path | None = None,
        *,
        token: str | int | None = None,
        probability: float | None = None,
        max_logits: int | None = None,
        max_features: int | None = None,
        node_threshold: float | None = None,
        link_threshold: float | None = None,
        ablations: int | None = None,
        first_position: int | None = None,
        corpus: Corpus | None = None,
        **settings: Unpack[Prompting],
    ) -> Graph:
        """Explain one prediction as a graph of features: those of some transcoders, or else the model's neurons.

        It explains `token`, or the likeliest tokens until they hold a `probability`. The thresholds are the shares of
        the influence that pruning keeps. With a `corpus`, the page shows each feature's top contexts. A prompt
        that starts with no special token gets a beginning-of-text token. The defaults are those of the command `graph`.
        """
        options = self._options(
            settings,
            Prompting,
            task=one_prompt(prompt),
            transcoders=None if transcoders is None else to_read(transcoders),
            token=self.to_single_token(token) if isinstance(token, str) else token,
            probability=probability,
            max_logits=max_logits,
            max_features=max_features,
            node_threshold=node_threshold,
            link_threshold=link_threshold,
            ablations=ablations,
            first_position=first_position,
            contexts=None if corpus is None else corpus_options(self, corpus, {}),
        )
        return Graph(*_native.attribution_graph(self._without_hooks(), options), self._handle)
