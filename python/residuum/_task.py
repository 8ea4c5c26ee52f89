"""Tasks, and the settings of the calls that take one."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, TypeAlias, TypedDict

from ._arrays import Floats
from ._grammar import Where, where
from ._native import InputError
from ._paths import Path, to_read

Records: TypeAlias = Path | Mapping[str, Any] | Iterable[Any]
"""A file, a list of dicts with the keys that the file would have, one such dict, or a data frame."""

Task: TypeAlias = Records
"""`Records` with `clean`, `corrupt`, `answer` and `foil`. Or a list of prompts, or a name such as `"@ioi:64"`."""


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


class Patching(Scoring, total=False):
    """What is measured, and where the changed values come from."""

    source: Literal["corrupt", "clean", "zero", "mean", "corrupt-mean"]
    """The command line's `--with`. By default the corrupt prompt's values go into the clean prompt."""
    per_prompt: bool
    """Keep each prompt's figures beside their mean."""
    fast: bool
    """Compute the changes in int8, and check a sample of cells in f32."""


def _plain(value: Any) -> Any:
    """Arrays, tensors and NumPy's numbers, as JSON can hold them."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a record holds text, numbers, lists and dicts, not {type(value).__name__}")


def records(given: Records) -> dict[str, Any]:
    """Records as the library takes them."""
    if isinstance(given, str | os.PathLike):
        path = to_read(given)
        if " " in path and not path.startswith("@") and not os.path.exists(path):
            raise FileNotFoundError(f"there is no file {path!r}; to give a prompt, put it in a list")
        return {"path": path}
    if isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ())):
        frame: Any = given
        return {"json": frame.to_json(orient="records")}
    if not isinstance(given, Iterable):
        raise TypeError(f"expected a path or a list of dicts, not {given!r}")
    each = [given] if isinstance(given, Mapping) else list(given)
    return {"json": json.dumps(each, default=_plain)}


def measuring_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that the library cannot take as they are."""
    options: dict[str, Any] = {}
    if "chat_options" in settings:
        options["chat_options"] = json.dumps(settings["chat_options"])
    if "loss_at" in settings:
        options["loss_at"] = where(settings["loss_at"])
    if callable(metric := settings.get("metric")):
        options["function"] = lambda logits, *parts: float(metric(logits, Example(*parts)))
    return options
