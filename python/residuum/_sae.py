"""Sparse autoencoders."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from . import _native
from ._arrays import ArrayLike, Floats, floats, read_only, rows_of
from ._keywords import DESCRIBED, Command
from ._methods import Methods
from ._paths import Path, to_write
from ._results import Feature, FeatureSweep, SaeQuality
from ._sites import Name
from ._task import Corpus, Task

_OPENING = Command(DESCRIBED["sae eval"], {})


class Sae:
    """A sparse autoencoder at one site of a model. `Model.load_sae` and `Model.train_sae` make one."""

    def __init__(self, model: Methods, held: _native.Held) -> None:
        self._model = model
        self._held = held
        self._sae = _native.HeldSae(held)
        self.site, self.d_in, self.d_sae, self.is_centred, self.prepend_bos = self._sae.describe()

    @cached_property
    def W_dec(self) -> Floats:
        """Each feature's direction: `[d_sae, d_in]`."""
        return read_only(self._sae.directions()).reshape(self.d_sae, self.d_in)

    def _rows(self, values: ArrayLike) -> tuple[dict[str, Floats], tuple[int, ...]]:
        array = floats(values, "an autoencoder's input")
        if array.ndim > 1 and array.shape[-1] != self.d_in == array.shape[-2] * array.shape[-1]:
            # The heads of `z` lie side by side.
            array = array.reshape(*array.shape[:-2], self.d_in)
        rows, shape = rows_of(array, self.d_in, "an autoencoder's input")
        return {"rows": rows}, shape

    def encode(self, values: ArrayLike) -> Floats:
        """The features of some activations, as in `sae.encode(cache[sae.site])`: `[…, d_in]` to `[…, d_sae]`."""
        rows, shape = self._rows(values)
        return self._sae.encode(rows).reshape(*shape, self.d_sae)

    def __call__(self, values: ArrayLike) -> Floats:
        """The reconstruction of some activations, in their shape."""
        array = floats(values, "an autoencoder's input")
        return self._sae.reconstruct(self._rows(array)[0]).reshape(array.shape)

    def save(self, folder: Path) -> None:
        """Write a new folder, as SAELens does."""
        self._sae.save(to_write(folder))

    def evaluate(self, corpus: Corpus, **settings: Any) -> SaeQuality:
        """Measure it on a text that it was not trained on. The settings are those of `Model.sae_eval`."""
        return self._model.sae_eval(self, corpus, **settings)

    def feature(self, feature: int | Iterable[int], corpus: Corpus, top: int = 10, **settings: Any) -> Feature:
        """Find a feature's `top` tokens, and its `top` contexts in a text, as `Model.sae_feature` does."""
        return self._model.sae_feature(self, feature, corpus, top, **settings)

    def sweep(
        self, task: Task, features: int | Iterable[int] | None = None, *, keep_error: bool = True, **settings: Any
    ) -> FeatureSweep:
        """Patch each of some features in turn, or with `scale` multiply it, as `Model.sae_sweep` does.

        Without `features`, every feature's effect is estimated, and the `top` are measured. Without `keep_error` the
        site holds only the reconstruction.
        """
        settings.setdefault("drop_error", not keep_error)
        return self._model.sae_sweep(self, task, features, **settings)

    def __repr__(self) -> str:
        return f"<residuum.Sae of {self.d_sae} features at {self.site}>"


class Autoencoders(Methods):
    """`load_sae` and `train_sae`."""

    def load_sae(
        self,
        name: Path,
        site: Name | None = None,
        *,
        centre: bool | None = None,
        norm_scaling_factor: float | None = None,
    ) -> Sae:
        """Open an autoencoder of SAELens, sparsify or Gemma Scope: a folder, or `"org/name:folder"` on the hub.

        `site` is needed if its config names none. Each vector's mean is removed if the config implies that it was
        trained on TransformerLens's centred stream, or as `centre` says.
        """
        centring = {} if centre is None else {"centre" if centre else "no_centre": True}
        given = {"sae": name, "site": site, "norm_scaling_factor": norm_scaling_factor, **centring}
        with _OPENING.naming_keywords():
            return Sae(self, _native.load_sae(self._handle, _OPENING.passed(given, self._sites)))

    def train_sae(self, corpus: Corpus, site: Name, **settings: Any) -> Sae:
        """Train a TopK autoencoder. The settings, such as `features` and `steps`, are those of `Model.sae_train`."""
        return Sae(self, self.sae_train(corpus, site, **settings)._held)
