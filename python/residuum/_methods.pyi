"""The methods, as the library describes them. `python -m residuum._stub` writes this file."""

from collections.abc import Callable, Iterable, Mapping
from typing import Literal

from ._base import Base
from ._changes import Changes
from ._grammar import Heads, Where
from ._paths import Path
from ._probes import Probes
from ._results import *
from ._sae import Sae
from ._sites import Name
from ._task import Corpus, Metric, Prompts, Records

FUNCTIONS: dict[str, Callable[..., Result]]
WITHOUT_MODEL: dict[str, Callable[..., Result]]

__all__ = ['merge', 'sae_encode']

class Methods(Base):
    def activations(self, sites: Name | Iterable[Name], out: Path, *, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, at: Where = 'all', prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Result:
        """Write the activations of a corpus or of prompts as safetensors.

        It gives the number of `tokens`, and the `sites`.

        It is the command `activations`."""

    def attention(self, prompt: Prompts | None = None, heads: Heads | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, from_: Where = 'last', to: Where | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Attention:
        """Give heads' attention weights, or their mean between some positions.

        For one prompt it gives the `tokens`, the `heads` and their `pattern`, by head, query and key.
        With `to` it gives the `attention` and its `error`, by layer and head.

        It is the command `attention`."""

    def attention_between(self, task: Records | None = None, from_: Where = 'last', to: Where | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, heads: Heads | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> AttentionShares:
        """Give heads' attention weights, or their mean between some positions.

        For one prompt it gives the `tokens`, the `heads` and their `pattern`, by head, query and key.
        With `to` it gives the `attention` and its `error`, by layer and head.

        It is the command `attention`."""

    def attribute(self, task: Records | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, sources: Heads | None = None, neurons: Where | None = None, top: int = 10, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Attribution:
        """Split the answer's logit among the terms of the residual sum.

        It gives the `total` and its parts: `embed`, `heads` by layer and head, `mlps` by layer, `bias`
        and `changes`, with the standard errors under `error`. `sources` and `neurons` split some further.

        It is the command `attribute`."""

    def bigram(self, token: str | int | None = None, *, id: int | None = None, strongest: bool = False, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, normed: bool = False, top: int = 10, prepend_bos: bool | None = None) -> Result:
        """Read the direct path from embedding to unembedding, or train one.

        After a token it gives the `top` tokens, and with `strongest` the `pairs`. On a corpus it gives
        the figures of four predictors: `bare`, `normed`, `model` and `counts`.

        It is the command `bigram`."""

    def bigram_fit(self, corpus: Corpus, *, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, rank: int = 64, epochs: int = 30, seed: int = 0, out: Path | None = None, prepend_bos: bool | None = None) -> Result:
        """Train a transformer of no layers on a text, with the model's tokenizer.

        It gives the `loss`, and the text's bigram `entropy`, which is the least that the loss can be.

        It is the command `bigram fit`."""

    def causal_trace(self, prompt: str | None = None, subject: str | None = None, *, prompt_file: Path | None = None, answer: str | None = None, facts: Records | None = None, known: bool = False, site: Literal["resid", "mlp", "attn"] = 'resid', window: int | None = None, noise: float = 3, samples: int = 10, seed: int = 0, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Result:
        """Locate a fact by causal tracing.

        It gives the answer's probability on the `clean` prompt and on the `corrupt` one, and that with
        each layer and position `restored`. Over facts it gives what is `recovered` and its `error`, by
        layer and by where the tokens lie.

        It is the command `trace`."""

    def compose(self, head: str | tuple[int, int] | None = None, *, offset: int = 1, top: int = 10) -> Result:
        """Score how much each head reads of what earlier heads write.

        It gives the `pairs`, each with its scores `q`, `k` and `v`, and the level of `chance`.

        It is the command `compose`."""

    def direction(self, positive: Records, negative: Records, site: str = 'resid', *, at: Where = 'last', out: Path | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Direction:
        """Take the difference of two sets of prompts' mean activations, to steer with.

        It gives the `direction` and its `error` by layer and dimension, and for each of the layers'
        `sites` its `norm` beside the `site_norm` of the values there. Its product is a `Direction`.

        It is the command `direction`."""

    def discover(self, task: Records | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, max_heads: int | None = None, max_edges: int | None = None, faithfulness: float | None = None, acdc: float | None = None, mib: bool = False, edges: bool = False, steps: int | None = None, holdout: float = 0.25, judge: bool = False, members: int = 64, draws: int = 3, sizes: float | Iterable[float] | None = None, show_edges: int | None = None, seed: int = 0, out: Path | None = None, eap: Path | None = None, dot: Path | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Circuit:
        """Find the heads or edges that do a task.

        It gives what `judge` does, and each member's measured `effects`, those that were `rejected`, and
        the figures on the `unseen` prompts, which are those `held_out`. Its product is a `Circuit`.
        With `mib` it gives the `cpr`, the `cmd` and their `curve`, and its product is a `Ranking`.

        It is the command `discover`."""

    def edit(self, facts: Records | None = None, corpus: Corpus | None = None, *, records: Where | None = None, prompt: str | None = None, subject: str | None = None, target: str | None = None, old: str | None = None, neuron: str | tuple[int, int] | None = None, scale: float | None = None, value: Records | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, method: Literal["rome", "memit"] | None = None, layers: Where | None = None, steps: int | None = None, reach: float | None = None, caution: float | None = None, seed: int = 0, cache: Path | None = None, out: Path | None = None, save: Path | None = None, prepend_bos: bool | None = None, keys: Mapping[str, Any] | None = None) -> Edit:
        """Write facts into the MLPs, or change one neuron's value.

        It gives the model's measures `before` and `after`: `efficacy`, `paraphrase` and `neighborhood`
        as shares of the prompts, `fluency`, `perplexity` and a `continuation`. Its product is an `Edit`.

        It is the command `edit`."""

    def evaluate(self, task: Records | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, metric: Metric | None = None, loss_at: Where | None = None, worst: int = 5, per_prompt: bool = False, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Evaluation:
        """Measure how well a task is done, and list the worst prompts.

        It gives the `metric` and the `accuracy` with their errors, and the same for each of the `groups`.

        It is the command `eval`."""

    def graph(self, prompt: Prompts | None = None, transcoders: Path | Sae | Result | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, out: Path | None = None, scan: str | None = None, max_features: int | None = None, probability: float = 0.95, max_logits: int = 10, token: str | int | None = None, id: int | None = None, node_threshold: float = 0.8, link_threshold: float = 0.98, ablations: int = 32, first_position: int | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, top: int = 8, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None) -> Graph:
        """Explain one prediction as a graph of neurons or transcoders' features.

        It gives the keys of the file that circuit-tracer's viewer opens, with the scores `replacement`,
        `completeness` and `coverage`, the `ablations` and their `correlation`. Its product is a `Graph`.

        It is the command `graph`."""

    def heads(self, prompt: Prompts | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, length: int | None = None, seed: int = 0, task: Records | None = None, pairs: Records | None = None, template: str | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Result:
        """Score every head as each known kind of head.

        It gives each score by layer and head: `previous_token`, `duplicate_token`, `induction`,
        `copying`, and `positional` with its `offset`. A task and pairs add further ones.

        It is the command `heads`."""

    def info(self, cpu: bool = False) -> Result:
        """Show the CPU's back ends, and the model's shape and sites.

        It gives the `back_ends`, the `int8` kernels and the `threads`; the `layers` and the other sizes;
        and the main `sites` and `all_sites`.

        It is the command `info`."""

    def intervene(self, task: Records | None = None, do: Changes | Iterable[Changes] | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, heads: Heads | None = None, layers: Where | None = None, neurons: Heads | None = None, site: str | None = None, at: Where = 'all', add: Path | None = None, probe: Path | None = None, label: str | None = None, scale: float | Iterable[float] | str = '1', project_out: bool = False, circuit: Path | Result | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Measured:
        """Change some heads, layers or neurons together, and measure the effect.

        It gives the `baseline` and the `metric`, with `baseline_error`, `error` and `effect_error`. With
        several factors, the figures of the change are lists.

        It is the command `intervene`."""

    def jacobian(self, corpus: Corpus, out: Path, *, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, layers: Where | None = None, skip: int = 16, prepend_bos: bool | None = None) -> Result:
        """Fit a Jacobian lens on a corpus, for `lens --jacobian`.

        It gives the `layers` that have a matrix, and the number of `sequences`. Its product is a
        `JacobianLens`. A fit that was stopped goes on when it is started again.

        It is the command `jacobian`."""

    def judge(self, task: Records | None = None, circuit: Circuit | Path | Heads | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, mib: bool = False, max_edges: int | None = None, heads: Heads | None = None, edges: str | Iterable[str] | None = None, members: int = 64, draws: int = 3, sizes: float | Iterable[float] | None = None, show_edges: int | None = None, seed: int = 0, out: Path | None = None, eap: Path | None = None, dot: Path | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Circuit:
        """Measure a circuit's faithfulness, completeness and necessity.

        It gives the `members` with their `scores`, the `faithfulness` with its `error`, the figures
        behind it under `whole`, and the `judgement`. Its product is a `Circuit`. With `mib` it
        gives what `discover` does then.

        It is the command `judge`."""

    def lens(self, prompt: Prompts | None = None, top: int = 5, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, track: str | int | None = None, track_id: int | None = None, at: Where | None = None, jacobian: Path | Result | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Lens:
        """Show the prediction after each layer, or track one token's rank.

        For one prompt it gives the likeliest tokens of each of the `layers` at the last position, and
        the likeliest at all `positions`. For a token or a task it gives the `rank` and the `probability`,
        by layer and position. Under a Jacobian lens, the layers are its `jacobian_layers`.

        It is the command `lens`."""

    def logits(self, prompt: Prompts | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, top: int = 10, all: bool = False, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Result:
        """Show the likeliest next tokens.

        It gives the prompt's `tokens` and the `top` ones after it, and with `all` the `logits` by
        position and token. Over a task, each entry of `per_prompt` has these.

        It is the command `logits`."""

    def loss(self, prompt: Prompts | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Result:
        """Give the loss of each token.

        It gives the `tokens`, the `loss` of each after the first, and their `mean`. Over a task it gives
        the `mean` and its `error`, and each entry of `per_prompt` has those three.

        It is the command `loss`."""

    def neuron(self, neurons: Heads | None = None, *, token: str | int | None = None, id: int | None = None, agreement: bool = False, sample: int = 300, seed: int = 0, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, top: int = 10, prepend_bos: bool | None = None) -> Result:
        """Read MLP neurons as keys and values.

        It gives the `neurons`, each with what it `promotes` and on a corpus its `triggers`; or those
        that promote a token; or the `agreement` and its `error` by layer.

        It is the command `neuron`."""

    def ov(self, head: str | tuple[int, int], *, bare: bool = False, top: int = 10, token: str | int | None = None, id: int | None = None, directions: int = 3) -> Result:
        """Show what a head writes when it attends to a token.

        For a token it gives the `top` and the `bottom` of the vocabulary. Without one it gives the
        singular `directions`, each with its `value` and what it `reads` and `writes`.

        It is the command `ov`."""

    def paths(self, task: Records | None = None, to: str | Iterable[str] = 'logits', *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, senders: Literal["heads", "mlps"] = 'heads', layers: Where = 'all', at: Where = 'all', direct: bool = False, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Sweep:
        """Patch only the paths from each head or MLP to the logits, some heads or some MLPs.

        It gives what `sweep` does.

        It is the command `paths`."""

    def probe(self, train: Records, test: Records, label: str = 'label', *, penalty: float = 0.003, steps: int = 60, seed: int = 0, out: Path | None = None, layer: int | None = None, prepend_bos: bool | None = None, keys: Mapping[str, Any] | None = None) -> Probes:
        """Train a linear classifier at each layer.

        It gives the `accuracy` and the `control` task's by layer, with their errors; that of the
        `majority` label; the `best` layer; and the `labels`. Its product is a `Probes`.

        It is the command `probe`."""

    def qk(self, head: str | tuple[int, int], *, bare: bool = False, top: int = 10, token: str | int | None = None, id: int | None = None, offset: int = 1) -> Result:
        """Show which tokens a head looks for from a token.

        It gives the `top` and the `bottom` of the vocabulary, by their attention scores.

        It is the command `qk`."""

    def replies(self, prompt: Prompts | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, task: Records | None = None, corrupt: str | None = None, max_tokens: int = 32, temperature: float = 0, top_k: int | None = None, top_p: float = 1, seed: int = 0, samples: int = 1, do: Changes | Iterable[Changes] | None = None, heads: Heads | None = None, layers: Where | None = None, neurons: Heads | None = None, site: str | None = None, at: Where = 'all', add: Path | None = None, probe: Path | None = None, label: str | None = None, scale: float | Iterable[float] | str = '1', project_out: bool = False, source: Literal["zero", "mean", "corrupt"] | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Result:
        """Continue a prompt, under any changes.

        It gives the prompt's `tokens`, those `generated`, and their `text`. Over a task, several
        factors or several samples, each of the `replies` has these, with its `prompt`, its factor `by`
        and its `sample`.

        It is the command `generate`."""

    def sae_eval(self, sae: Path | Sae | Result, corpus: Corpus, *, site: Name | None = None, centre: bool = False, no_centre: bool = False, norm_scaling_factor: float | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, pca: Corpus | None = None, prepend_bos: bool | None = None) -> SaeQuality:
        """Measure an autoencoder or transcoders on a text.

        It gives the `variance_explained`, `l0`, the `dead` features, the `loss` beside the `clean_loss`
        and the `zero_loss`, the `loss_recovered`, and the same of any `pca`.

        It is the command `sae eval`."""

    def sae_feature(self, sae: Path | Sae | Result, features: int | Iterable[int], corpus: Corpus, top: int = 10, *, site: Name | None = None, centre: bool = False, no_centre: bool = False, norm_scaling_factor: float | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, prepend_bos: bool | None = None) -> Feature:
        """Show features' contexts, the tokens that they promote, and their histograms.

        It gives the `features`, each with what it `promotes` and its `triggers`.

        It is the command `sae feature`."""

    def sae_sweep(self, sae: Path | Sae | Result, task: Records | None = None, features: int | Iterable[int] | None = None, *, site: Name | None = None, centre: bool = False, no_centre: bool = False, norm_scaling_factor: float | None = None, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, top: int = 10, steps: int = 1, scale: float | None = None, at: Where = 'all', drop_error: bool = False, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> FeatureSweep:
        """Ablate, patch or scale features, and measure the effects.

        It gives the `features`, the `metric` with each changed and with all changed `together`, the
        `baseline`, the metric with the autoencoder only `spliced` in, and any `estimates` of all features.

        It is the command `sae sweep`."""

    def sae_train(self, corpus: Corpus, site: Name | None = None, *, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, transcode: Where | None = None, features: int | None = None, active: int = 32, steps: int = 4000, batch: int = 1024, rate: float = 0.001, seed: int = 0, buffer: int | str = '1G', save_every: int = 500, out: Path | None = None, prepend_bos: bool | None = None) -> Result:
        """Train a TopK autoencoder, or transcoders. The same command goes on after a kill.

        It gives the number of `features` and of `steps`. Its product is an `Sae`, or `Transcoders`.

        It is the command `sae train`."""

    def sweep(self, task: Records | None = None, site: str | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, answer: str | Iterable[str] | None = None, foil: str | Iterable[str] | None = None, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, source: Literal["zero", "mean", "corrupt", "corrupt-mean", "clean", "other"] | None = None, other: Path | Base | None = None, metric: Metric = 'logit-diff', loss_at: Where | None = None, per_prompt: bool = False, at: Where = 'all', layers: Where = 'all', window: int = 1, knockout: Where | None = None, estimate: bool = False, top: int | None = None, steps: int = 1, shard: str | None = None, out: Path | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None, fast: bool = False, int8: str | None = None) -> Sweep:
        """Change each head, neuron or layer in turn, and map the effects.

        It gives the `baseline`, and the `metric` with its `error` and `effect_error` by layer, by head
        for a site with heads or by tensor for weights, and by position if each has a column.

        It is the command `sweep`."""

    def task(self, name: Literal["ioi", "ioi-flip", "induction", "greater-than"], *, count: int = 16, seed: int = 0, out: Path | None = None) -> Result:
        """Print a built-in task as a task file.

        It gives the `pairs`, each with the keys of a task file's line.

        It is the command `task`."""

    def track(self, task: Records | None = None, token: str | int | None = None, *, prompt: Prompts | None = None, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, corrupt: str | None = None, top: int = 5, track_id: int | None = None, at: Where | None = None, jacobian: Path | Result | None = None, prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None, keys: Mapping[str, Any] | None = None) -> Tracked:
        """Show the prediction after each layer, or track one token's rank.

        For one prompt it gives the likeliest tokens of each of the `layers` at the last position, and
        the likeliest at all `positions`. For a token or a task it gives the `rank` and the `probability`,
        by layer and position. Under a Jacobian lens, the layers are its `jacobian_layers`.

        It is the command `lens`."""

    def trigrams(self, head: str | tuple[int, int], *, bare: bool = False, top: int = 10, offset: int = 1, corpus: Corpus | None = None, context: int | None = None, max_tokens: int | None = None, shuffle: int | None = None, prepend_bos: bool | None = None) -> Result:
        """List a head's strongest skip-trigrams.

        It gives the `trigrams`, each with its `tokens` and its scores `qk` and `ov`.

        It is the command `trigrams`."""

    def verify(self, prompt: Prompts | None = None, *, prompt_file: Path | None = None, tokens: int | Iterable[int] | None = None, against: Path | None = None, precision: str | None = None, layers: Where | None = None, at: Where = 'all', prepend_bos: bool | None = None, chat: bool = False, system: str | None = None, prefill: str | None = None, chat_options: Mapping[str, Any] | None = None, marks: Mapping[str, Any] | None = None) -> Result:
        """Check the engine, or another implementation, against a plain f64 model.

        It gives the `verdict`, the `first_divergence` and its likely `causes`, the `resolution`,
        and the figures and the verdict of each of the `sites`.

        It is the command `verify`."""

def merge(shares: Path | Iterable[Path], *, model: str | None = None) -> Sweep:
    """Join the shares of a sweep.

    It gives what `sweep` does, and `fast_shares` if they were computed under `fast`.

    It is the command `merge`."""

def sae_encode(sae: Path | Sae | Result, input: Records, *, site: Name | None = None, centre: bool = False, no_centre: bool = False, norm_scaling_factor: float | None = None, model: str | None = None) -> Result:
    """Turn vectors into features and back.

    It gives the `features` and the `reconstruction` of each vector.

    It is the command `sae encode`."""
