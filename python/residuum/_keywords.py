"""The library's parameters as Python's keywords: their names, their types, and what is converted for each."""

import json
import keyword
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from . import _native
from ._changes import as_options
from ._grammar import heads, indices, where
from ._native import InputError
from ._paths import to_read, to_write
from ._sites import Sites
from ._task import Example, as_json, one_prompt, records

# Where a flag's name is taken in Python, or TransformerLens has another, or the keyword holds several.
_RENAMED = {"with": "source", "bos": "prepend_bos", "mark": "marks", "key": "keys", "chat_option": "chat_options"}

# TransformerLens's names for the kinds of site.
_SITE_KINDS = {"z": "head", "resid_pre": "resid", "attn_out": "attn", "mlp_out": "mlp", "post": "neuron"}

# The annotation of each kind of value. These kinds take a list as well as one value.
_TYPES_OF_ANY_NUMBER = {
    "places": "Where",
    "members": "Heads",
    "pair": "Mapping[str, Any]",
    "factors": "float | Iterable[float]",
}
_TYPES = _TYPES_OF_ANY_NUMBER | {
    "switch": "bool",
    "integer": "int",
    "number": "float",
    "size": "int | str",
    "text": "str",
    "prompt": "Prompts",
    "token": "str | int",
    "member": "str | tuple[int, int]",
    "site": "Name",
    "site_kind": "str",
    "metric": "Metric",
    "change": "Changes",
    "records": "Records",
    "corpus": "Corpus",
    "stored": "Path | Result",
    "model": "Path | Base",
    "dictionary": "Path | Sae | Result",
}


@dataclass(frozen=True)
class Keyword:
    """One parameter of a method, as `_native.commands` describes it."""

    name: str
    parameter: dict[str, Any]

    @property
    def default(self) -> Any:
        default = self.parameter["default"]
        # Leaving out `prepend_bos` is not the same as `False`, which removes a tokenizer's own token too.
        if self.parameter["name"] == "bos" or default == []:
            return None
        return default[0] if isinstance(default, list) else default

    @property
    def annotation(self) -> str:
        kind, choices = self.parameter["kind"], self.parameter["choices"]
        text = f"Literal[{', '.join(json.dumps(name) for name, _ in choices)}]" if kind == "choice" else None
        text = text or _TYPES.get(kind, "Path")
        if kind == "factors":
            text += " | str"
        elif self.parameter["is_list"] and kind not in _TYPES_OF_ANY_NUMBER:
            text += f" | Iterable[{text}]"
        return f"{text} | None" if self.default is None and not self.parameter["is_required"] else text

    def passed(self, value: Any, sites: Sites | None) -> Any:
        """A value as `_native.call` takes it: JSON, a path in a tuple, something held, a function, or a list."""
        kind = self.parameter["kind"]
        if kind == "pair":
            text: Callable[[Any], str] = as_json if self.parameter["name"] == "chat_option" else str
            return as_json([f"{name}={text(each)}" for name, each in dict(value).items()])
        if self.parameter["is_list"] and kind not in _TYPES_OF_ANY_NUMBER:
            if kind == "integer":
                return as_json(indices(value))
            is_one = isinstance(value, str) or not isinstance(value, Iterable) or kind == "site" and _is_pair(value)
            return [_passed(kind, each, sites) for each in ([value] if is_one else value)]
        return _passed(kind, value, sites)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) > 1 and not isinstance(value[1], str | tuple)


def _passed(kind: str, value: Any, sites: Sites | None) -> Any:
    match kind:
        case "records" | "corpus":
            return records(value)
        case "input_file" | "file_or_folder":
            return (to_read(value),)
        case "stored" | "dictionary":
            return getattr(value, "_held", None) or (to_read(value),)
        case "model":
            return _native.as_other(value._without_hooks()) if hasattr(value, "_handle") else (to_read(value),)
        case "output_file" | "output_folder":
            return (to_write(value),)
        case "cache":
            return (os.path.expanduser(value),)
        case "metric" if callable(value):
            return lambda logits, *parts: float(value(logits, Example(*parts)))
        case "change" if sites:
            return _native.change(as_options(value, sites))
        case "site" if sites and not (isinstance(value, str) and value.startswith("blocks.")):
            return as_json(sites.find(value))
        case "site_kind":
            return as_json(_SITE_KINDS.get(value, value))
        case "places":
            return as_json(where(value))
        case "members":
            return as_json(heads(value))
        case "member":
            return as_json(heads([value]))
        case "prompt":
            return as_json(one_prompt(value))
        case "switch":
            return as_json(bool(value))
        case "factors" if isinstance(value, Iterable) and not isinstance(value, str):
            return as_json([float(factor) for factor in value])
        case "number" | "factors" if isinstance(value, float) and not math.isfinite(value):
            # JSON has no such number. As text, the library refuses it by its keyword.
            return as_json(str(value))
    return as_json(value)


class Command:
    """One of the library's methods, with its keywords by their names in Python."""

    def __init__(self, described: dict[str, Any], renamed: Mapping[str, str]) -> None:
        self.name: str = described["name"]
        self.takes_model: bool = described["takes_model"]
        self.keywords: dict[str, Keyword] = {}
        for parameter in described["parameters"]:
            name = (_RENAMED | dict(renamed)).get(parameter["name"], parameter["name"])
            name += "_" * keyword.iskeyword(name)
            self.keywords[name] = Keyword(name, parameter)
        self._about = f"{described['summary']}.\n\n{described['details']}".rstrip()

    def refuse_unknown(self, given: Mapping[str, Any]) -> None:
        if unknown := sorted(given.keys() - self.keywords.keys()):
            raise TypeError(f"there is no keyword {unknown[0]!r}; the keywords are {', '.join(self.keywords)}")

    def passed(self, given: Mapping[str, Any], sites: Sites | None) -> dict[str, Any]:
        """Some keywords as `_native.call` takes them. `None` stands for one that is left out."""
        self.refuse_unknown(given)
        keywords = ((self.keywords[name], value) for name, value in given.items() if value is not None)
        return {own.parameter["name"]: own.passed(value, sites) for own, value in keywords}

    def in_python(self, text: str) -> str:
        """The library names parameters as flags. This names them as keywords."""
        names = {"--" + own.parameter["name"].replace("_", "-"): own.name for own in self.keywords.values()}
        names |= {"--memory": "memory"}
        flag = r"(?<![\w`-])--[a-z][a-z0-9-]*"
        return re.sub(flag, lambda found: f"`{names[found[0]]}`" if found[0] in names else found[0], text)

    @contextmanager
    def naming_keywords(self) -> Iterator[None]:
        """Makes a refusal name keywords."""
        try:
            yield
        except InputError as error:
            error.args = (self.in_python(str(error)),)
            raise

    @property
    def docstring(self) -> str:
        lines = [f"{own.name}: {own.parameter['help']}" for own in self.keywords.values()]
        return self.in_python(f"{self._about}\n\nIt is the command `{self.name}`.\n\n" + "\n".join(lines))


DESCRIBED: dict[str, dict[str, Any]] = {command["name"]: command for command in json.loads(_native.commands())}

EVALUATING = Command(DESCRIBED["eval"], {})
"""It has every keyword that says how a task is read and scored, so calls that are no method convert theirs by it."""
