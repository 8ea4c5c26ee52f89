"""Writes `_methods.pyi`, from which editors and type checkers learn the methods.

python -m residuum._stub > python/residuum/_methods.pyi
"""

import inspect
import textwrap
from collections.abc import Callable

from ._methods import FUNCTIONS, WITHOUT_MODEL

_HEAD = '''"""The methods, as the library describes them. `python -m residuum._stub` writes this file."""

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
'''


def declared(call: Callable[..., object]) -> str:
    """One function's lines."""
    signature = inspect.signature(call)
    words = []
    for own in signature.parameters.values():
        if own.kind is own.KEYWORD_ONLY and "*" not in words:
            words.append("*")
        annotation = "" if own.annotation is own.empty else f": {own.annotation}"
        words.append(own.name + annotation + ("" if own.default is own.empty else f" = {own.default!r}"))
    # Each keyword's help is left to `help()`, since most are the same in every method.
    about = "\n\n".join(str(call.__doc__).split("\n\n")[:-1])
    body = textwrap.indent(f'"""{about}"""', "    ")
    return f"def {call.__name__}({', '.join(words)}) -> {signature.return_annotation}:\n{body}\n"


def stub() -> str:
    """The file's text."""
    methods = [declared(call) for name, call in sorted(FUNCTIONS.items()) if name not in WITHOUT_MODEL]
    functions = [declared(call) for _, call in sorted(WITHOUT_MODEL.items())]
    names = f"__all__ = {list(WITHOUT_MODEL)!r}\n"
    return "\n".join([_HEAD, names, "class Methods(Base):\n" + textwrap.indent("\n".join(methods), "    "), *functions])


if __name__ == "__main__":
    print(stub(), end="")
