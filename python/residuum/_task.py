"""Prompts, tasks and corpora, as Python gives them and as the library takes them."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, TypeAlias, TypedDict, TypeVar

import numpy as np

from ._arrays import Floats, is_tensor, to_numpy
from ._grammar import Where
from ._native import InputError
from ._paths import Path, to_read

_T = TypeVar("_T")

Records: TypeAlias = Path | Mapping[str, Any] | Iterable[Any]
"""A file, a list of dicts with the keys that the file would have, one such dict, or a data frame."""

Task: TypeAlias = Records
"""`Records` with `clean`, `corrupt`, `answer` and `foil`. Or a list of prompts, or a name such as `"@ioi:64"`."""


Prompts: TypeAlias = Any
"""Text, token ids, or a list of `{"role": …, "content": …}`. Or a batch: a list of those, or a 2-D array of ids."""

Prompt: TypeAlias = str | list[int] | list[Mapping[str, str]]

Corpus: TypeAlias = Path | Prompts
"""A text file, which is cut into sequences. Or the sequences themselves: a list of texts, or of token ids."""


@dataclass(frozen=True)
class Example:
    """One prompt of a task, as token ids. A metric of your own is given it."""

    index: int
    """Its place in the task."""
    clean: list[int]
    corrupt: list[int] | None
    answers: list[list[int]]
    foils: list[list[int]]

    @property
    def answer(self) -> int:
        """The id of the one answer, which is one token."""
        return _only_token(self.answers, "answer")

    @property
    def foil(self) -> int:
        """The id of the one foil, which is one token."""
        return _only_token(self.foils, "foil")


def _only_token(continuations: list[list[int]], key: str) -> int:
    if [len(tokens) for tokens in continuations] != [1]:
        raise InputError(f"the example has no single `{key}` of one token; its `{key}s` are {continuations}")
    return continuations[0][0]


MetricName: TypeAlias = Literal["logit-diff", "logprob", "kl", "loss", "prob", "prob-diff", "accuracy", "rank"]
Metric: TypeAlias = MetricName | Callable[[Floats, Example], SupportsFloat]


class Prompting(TypedDict, total=False):
    """How a task or a prompt becomes tokens."""

    prepend_bos: bool | None
    chat: bool
    """Put each prompt through the model's chat template, as a user's turn."""
    system: str
    prefill: str
    """The text with which the assistant's reply begins."""
    chat_options: dict[str, Any]
    """What else the template is told, such as `{"enable_thinking": False}`."""
    marks: dict[str, str]
    """Names for parts of every prompt, such as `{"subject": "Eiffel Tower"}`, to use as positions."""
    keys: dict[str, str]
    """Your names for our keys, such as `{"clean": "prompt"}`."""


class Scoring(Prompting, total=False):
    """What is measured."""

    metric: Metric
    """By default `"logit-diff"`. A function takes the last token's logits, `[d_vocab]`, and the `Example`."""
    loss_at: Where
    """For `"loss"`: the positions from which the next token is predicted."""


def _plain(value: Any) -> Any:
    """Arrays, tensors and NumPy's numbers, as JSON can hold them."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a record holds text, numbers, lists and dicts, not {type(value).__name__}")


def as_json(value: Any) -> str:
    return json.dumps(value, default=_plain)


def records(given: Records) -> str | tuple[str]:
    """Records as the library takes them: a path in a tuple, or JSON."""
    if isinstance(given, str | os.PathLike):
        path = to_read(given)
        if " " in path and not path.startswith("@") and not os.path.exists(path):
            raise FileNotFoundError(f"there is no file {path!r}; to give a prompt, put it in a list")
        return (path,)
    if isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        frame: Any = given
        return str(frame.to_json(orient="records"))
    if not isinstance(given, Iterable):
        raise TypeError(f"expected a path or a list of dicts, not {given!r}")
    each = [given] if isinstance(given, Mapping) else to_numpy(given).tolist() if is_tensor(given) else list(given)
    # A flat list of numbers is one prompt's ids, or one vector.
    return as_json([each] if each and isinstance(each[0], int | float | np.number) else each)


def split(prompts: Prompts) -> tuple[list[Prompt], bool]:
    """Each prompt, and whether they came as a batch."""
    if isinstance(prompts, str):
        return [prompts], False
    if isinstance(prompts, list | tuple) and prompts:
        if all(isinstance(prompt, Mapping) for prompt in prompts):
            return [list(prompts)], False
        if any(isinstance(prompt, str | list | tuple) or getattr(prompt, "ndim", 0) for prompt in prompts):
            return [only(split(prompt)[0]) for prompt in prompts], True
    ids = to_numpy(prompts)
    if ids.ndim == 1 and ids.dtype.kind in "OU" and all(isinstance(text, str) for text in ids) and ids.size:
        return ids.tolist(), True
    if ids.size and ids.dtype.kind not in "iu":
        kind = f"an array of {ids.dtype}" if ids.ndim or is_tensor(prompts) else type(prompts).__name__
        raise TypeError(f"a prompt is text, integer token ids or a list of messages, not {kind}")
    if ids.ndim > 2 or ids.ndim == 2 and not len(ids):
        raise InputError(f"tokens must be [position] or [batch, position], and have the shape {ids.shape}")
    for extreme in (ids.min(), ids.max()) if ids.size else ():
        if not 0 <= int(extreme) < 1 << 32:
            raise InputError(f"{extreme} is not a token id")
    return np.atleast_2d(ids).tolist(), ids.ndim == 2


def only(prompts: Sequence[_T]) -> _T:
    if len(prompts) != 1:
        raise InputError(f"expected one prompt, not {len(prompts)}")
    return prompts[0]


def one_prompt(prompt: Prompts) -> Prompt:
    return only(split(prompt)[0])
