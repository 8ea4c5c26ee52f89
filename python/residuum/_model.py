"""`Model`: loading one, and making others from it."""

import json
from collections.abc import Mapping
from typing import Any, Self, Unpack

import numpy as np

from . import _native
from ._arrays import ArrayLike, Floats, flat, shaped, to_numpy
from ._base import Config
from ._cache import Gradients
from ._changes import Changes, as_options
from ._edits import Edits
from ._keywords import EVALUATING
from ._missing import naming_ours
from ._passes import Passes
from ._paths import Path, to_read
from ._progress import warn
from ._run import cached_sites
from ._sae import Autoencoders
from ._sites import Filter
from ._task import Example, Prompting, Scoring, Task
from ._weights import Weights


class Model(Passes, Weights, Edits, Autoencoders):
    """A transformer, with its tokenizer. `Model.load` makes one.

    Only `enable_compatibility_mode` changes its weights: `under` and `with_edit` give another model that shares them.
    Several threads may use one model at once. Every call releases the GIL, and stops on Ctrl-C.
    """

    @classmethod
    @naming_ours
    def load(
        cls,
        name: Path = "openai-community/gpt2",
        *,
        adapter: Path | None = None,
        default_prepend_bos: bool = False,
        memory: int | None = None,
    ) -> Self:
        """Open a folder, or a model on the Hugging Face hub. The weights are mapped, not read.

        `adapter` is a LoRA that peft saved. One whose config names its base can be given as `name` too.
        `default_prepend_bos=True` gives TransformerLens's default. `memory` is a budget in bytes for everything but
        the weights; by default it is three quarters of the machine's.
        """
        options = {"adapter": adapter and to_read(adapter), "memory": memory}
        handle = _native.load(to_read(name), options | {"default_prepend_bos": bool(default_prepend_bos)})
        return cls(handle, Config(**json.loads(_native.config(handle)), default_prepend_bos=default_prepend_bos))

    from_pretrained = load

    def under(self, *changes: Changes, task: Task | None = None, **settings: Unpack[Prompting]) -> Self:
        """The same model, with some changes that hold in every call: the command line's `--do`.

        >>> model.under("zero head 9.9,9.6 at=-1").sweep("@ioi")

        A `mean` is taken over the prompts of `task`, or without one over those of each call's own task.
        """
        each = [_native.change(as_options(change, self._sites)) for change in changes]
        with EVALUATING.naming_keywords():
            return self._sharing_weights(_native.under(self._handle, each, self._passed(task, settings, Prompting)))

    def gradients(self, task: Task, names_filter: Filter | None = None, **settings: Unpack[Scoring]) -> Gradients:
        """The gradient of a metric on each clean prompt, at some sites. `Trace.backward` starts from anything else.

        A `metric` of your own takes the last token's logits and the `Example`, and returns its figure and that
        figure's gradient with respect to the logits.
        """
        options: dict[str, Any] = {"sites": (names := cached_sites(self._sites, names_filter))}
        if callable(function := settings.get("metric")):
            del settings["metric"]

            def metric(logits: Floats, *parts: Any) -> tuple[float, Floats]:
                both: Any = function(logits, Example(*parts))
                if not isinstance(both, tuple) or len(both) != 2:
                    raise TypeError("here a metric returns its figure, and that figure's gradient by the logits")
                return float(both[0]), flat(shaped(both[1], logits.shape, "the metric's gradient"))

            options["metric"] = metric
        with EVALUATING.naming_keywords():
            keywords = self._passed(task, settings, Scoring)
            lengths, figures, tables = _native.gradients(self._without_hooks(), options, keywords)
        return Gradients(self._sites, self._sites.unpack_all(names, tables, lengths), figures)

    def tokens_to_residual_directions(self, tokens: str | ArrayLike) -> Floats:
        """Each token's column of `W_U`, `[…, d_model]`. A lone token, as text or an id, gives `[d_model]`."""
        ids = np.asarray(self.to_single_token(tokens)) if isinstance(tokens, str) else to_numpy(tokens)
        if ids.dtype.kind not in "iu" or not ((ids >= 0) & (ids < self.cfg.d_vocab)).all():
            raise _native.InputError(f"token ids are integers from 0 to {self.cfg.d_vocab - 1}")
        if not self._is_folded:
            warn("these directions lack the final norm's gain; for attribution, call `enable_compatibility_mode` first")
        directions: Floats = self.W_U.T[ids.item() if ids.size == 1 else ids]
        return directions

    def _passed(self, task: Task | None, settings: Mapping[str, Any], known: type) -> dict[str, Any]:
        """A task and its settings as the library takes them. `known` is the `TypedDict` of those."""
        names = known.__annotations__.keys()
        if unknown := sorted(settings.keys() - names):
            raise TypeError(f"there is no keyword {unknown[0]!r}; the settings are {', '.join(names)}")
        return EVALUATING.passed({"task": task, **settings}, self._sites)

    def __deepcopy__(self, memo: object) -> Self:
        """A model with hooks of its own. The weights never change, so they are shared."""
        return self._sharing_weights(self._handle)

    def __repr__(self) -> str:
        cfg = self.cfg
        return f"<residuum.Model {cfg.model_name!r}: {cfg.n_layers} layers of {cfg.n_heads} heads, {cfg.d_model} wide>"
