"""The models that edits of the weights make. Each leaves this one and its files as they are."""

from typing import Self

from . import _native
from ._arrays import ArrayLike, flat, shaped
from ._base import Base
from ._paths import Path, to_read, to_write
from ._results import Edit


class Edits(Base):
    """`with_edit`, `with_neuron` and `save_pretrained`."""

    def with_edit(self, edit: Edit | Path) -> Self:
        """The model under an edit, or under the file of one.

        >>> fact = {"prompt": "The {} is in the city of", "subject": "Eiffel Tower", "target_new": "Rome"}
        >>> edited = model.with_edit(model.edit(fact, "corpus.txt"))
        """
        passed = edit._held if isinstance(edit, Edit) else (to_read(edit),)
        return self._sharing_weights(_native.with_edit(self._handle, passed))

    def with_neuron(self, layer: int, neuron: int, value: ArrayLike) -> Self:
        """The model in which a neuron writes another vector: `W_out[layer, neuron]` is `value`."""
        vector = flat(shaped(value, (self.cfg.d_model,), "a neuron's value"))
        return self._sharing_weights(_native.with_neuron(self._handle, {"neuron": (layer, neuron), "value": vector}))

    def save_pretrained(self, folder: Path) -> None:
        """Write the whole checkpoint, with any edits, into a new folder."""
        if self._is_folded:
            raise _native.InputError("a checkpoint has no place for folded weights; save it before they are folded")
        _native.save_checkpoint(self._handle, to_write(folder))
