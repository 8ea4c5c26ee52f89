"""`Model`: loading one, and making others from it."""

import json
from collections.abc import Mapping
from typing import Any, Self, Unpack

from . import _native
from ._base import Config
from ._cache import Gradients
from ._changes import Changes, as_options
from ._edits import Edits
from ._keywords import EVALUATING
from ._passes import Passes
from ._paths import Path, to_read
from ._run import cached_sites
from ._sae import Autoencoders
from ._sites import Filter
from ._task import Prompting, Scoring, Task
from ._weights import Weights


class Model(Passes, Weights, Edits, Autoencoders):
    """A transformer, with its tokenizer. `Model.load` makes one.

    Its weights never change: `under` and `with_edit` give another model that shares them. Several threads may use
    one model at once. Every call releases the GIL, and stops on Ctrl-C.
    """

    @classmethod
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
        """The gradient of a metric on each clean prompt, at some sites. `Trace.backward` starts from anything else."""
        names = cached_sites(self._sites, names_filter)
        with EVALUATING.naming_keywords():
            keywords = self._passed(task, settings, Scoring)
            lengths, metric, tables = _native.gradients(self._without_hooks(), {"sites": names}, keywords)
        return Gradients(self._sites, self._sites.unpack_all(names, tables, lengths), metric)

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
