"""Every method of the library, as a call of `Model`. Each is made from the library's description of it.

So a new method needs nothing here. `_methods.pyi` is written from these by `python -m residuum._stub`.
"""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import _native, _results
from ._base import Base
from ._grammar import heads
from ._keywords import DESCRIBED, Command
from ._native import InputError
from ._probes import Probes
from ._results import Result


def _name_circuit(given: dict[str, Any]) -> dict[str, Any]:
    """`judge` takes as its `circuit` some heads or edges too."""
    circuit = given.get("circuit")
    is_file = isinstance(circuit, os.PathLike) or isinstance(circuit, str) and circuit.strip("0123456789., ")
    if circuit is None or is_file or isinstance(circuit, Result):
        return given
    if not (members := heads(circuit)):
        raise InputError("the circuit has no members")
    return {**given, "circuit": None} | ({"edges": members.split(",")} if "->" in members else {"heads": members})


@dataclass(frozen=True)
class _Spelling:
    """How Python calls a method, where that is not as its description implies."""

    command: str
    positional: str = ""
    """The keywords that may go without their names."""
    result: type[Result] = Result
    renamed: Mapping[str, str] = field(default_factory=dict)
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict
    annotations: Mapping[str, str] = field(default_factory=dict)


_SPELLINGS = {
    "evaluate": _Spelling("eval", "task", _results.Evaluation),
    "replies": _Spelling("generate"),
    "causal_trace": _Spelling("trace", "prompt subject"),
    "attribute": _Spelling("attribute", "task", _results.Attribution),
    "lens": _Spelling("lens", "prompt top", _results.Lens),
    "track": _Spelling("lens", "task token", _results.Tracked, {"track": "token"}),
    "attention": _Spelling("attention", "prompt heads", _results.Attention),
    "attention_between": _Spelling("attention", "task from_ to", _results.AttentionShares),
    "direction": _Spelling("direction", "positive negative site", _results.Direction),
    "sweep": _Spelling("sweep", "task site", _results.Sweep),
    "merge": _Spelling("merge", "shares", _results.Sweep),
    "paths": _Spelling("paths", "task to", _results.Sweep, {"from": "senders"}),
    "intervene": _Spelling("intervene", "task do", _results.Measured),
    "discover": _Spelling("discover", "task", _results.Circuit),
    "judge": _Spelling(
        "judge",
        "task circuit",
        _results.Circuit,
        adapt=_name_circuit,
        annotations={"circuit": "Circuit | Path | Heads | None"},
    ),
    "graph": _Spelling("graph", "prompt transcoders", _results.Graph),
    "edit": _Spelling("edit", "facts corpus", _results.Edit),
    "probe": _Spelling("probe", "train test label", Probes),
    "sae_train": _Spelling("sae train", "corpus site"),
    "sae_eval": _Spelling("sae eval", "sae corpus", _results.SaeQuality),
    "sae_feature": _Spelling("sae feature", "sae features corpus top", _results.Feature),
    "sae_sweep": _Spelling("sae sweep", "sae task features", _results.FeatureSweep),
}
_SPELLED = {spelling.command for spelling in _SPELLINGS.values()}
_SPELLINGS |= {name.replace(" ", "_"): _Spelling(name) for name in DESCRIBED if name not in _SPELLED}


def _signature(command: Command, spelling: _Spelling) -> inspect.Signature:
    names = list(command.keywords)
    # A method that scores answers is more often given a task, and any other its first parameter.
    first = ["task"] if "foil" in names else names[:1]
    required = [name for name in names if command.keywords[name].parameter["is_required"]]
    positional = spelling.positional.split() or list(dict.fromkeys(required or first))
    parameters = [inspect.Parameter("self", inspect.Parameter.POSITIONAL_OR_KEYWORD)] * command.takes_model
    for name in positional + [name for name in names if name not in positional]:
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD if name in positional else inspect.Parameter.KEYWORD_ONLY
        own = command.keywords[name]
        default = inspect.Parameter.empty if name in required else own.default
        annotation = spelling.annotations.get(name, own.annotation)
        parameters.append(inspect.Parameter(name, kind, default=default, annotation=annotation))
    return inspect.Signature(parameters, return_annotation=spelling.result.__name__)


def _function(name: str, spelling: _Spelling) -> Callable[..., Result]:
    command = Command(DESCRIBED[spelling.command], spelling.renamed)
    signature = _signature(command, spelling)

    def call(*arguments: Any, **keywords: Any) -> Result:
        command.refuse_unknown(keywords)
        given = spelling.adapt(signature.bind(*arguments, **keywords).arguments)
        model: Base | None = given.pop("self", None)
        handle = model._without_hooks() if model else None
        with command.naming_keywords():
            found = _native.call(handle, command.name, command.passed(given, model._sites if model else None))
        result = spelling.result(found, handle)
        try:
            found.check()
        except (OSError, InputError) as error:
            # The work is done, so it is not lost to a file that could not be written.
            vars(error)["result"] = result
            raise
        return result

    call.__name__ = name
    call.__qualname__ = f"Model.{name}" if command.takes_model else name
    call.__doc__ = command.docstring
    vars(call).update(__signature__=signature, command=command)
    return call


class Methods(Base):
    """The methods that take a model."""


FUNCTIONS = {name: _function(name, spelling) for name, spelling in _SPELLINGS.items()}

WITHOUT_MODEL = {name: call for name, call in FUNCTIONS.items() if not vars(call)["command"].takes_model}
"""These are functions of the package itself."""

for _name in FUNCTIONS.keys() - WITHOUT_MODEL.keys():
    setattr(Methods, _name, FUNCTIONS[_name])
globals().update(WITHOUT_MODEL)

__all__ = [*WITHOUT_MODEL]
