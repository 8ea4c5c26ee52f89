"""Take transformers apart on a CPU, with TransformerLens's names and without PyTorch.

>>> import residuum
>>> model = residuum.Model.load("openai-community/gpt2")
>>> logits, cache = model.run_with_cache("When Mary and John went to the store, John gave a drink to")
>>> cache["pattern", 9].shape
(1, 12, 14, 14)
>>> model.sweep("@ioi", site="head").metric.shape
(12, 12)
"""

from typing import TYPE_CHECKING

from . import _missing
from ._base import Config
from ._cache import Cache, Gradients
from ._changes import Change, add, interchange, knockout, patch, project_out, replace, scale, zero
from ._factored import FactoredMatrix
from ._hooks import HookPoint
from ._methods import *  # noqa: F403
from ._methods import __all__ as _without_model
from ._model import Model
from ._native import VERSION, InputError, get_num_threads, set_num_threads
from ._probes import Probe, Probes
from ._progress import set_progress
from ._results import (
    Attention,
    AttentionShares,
    Attribution,
    Circuit,
    Direction,
    Edit,
    Evaluation,
    Feature,
    FeatureSweep,
    Graph,
    Lens,
    Result,
    SaeQuality,
    Sweep,
    Tracked,
    heat_map,
)
from ._sae import Sae
from ._sites import get_act_name
from ._task import Example
from ._test_prompt import test_prompt
from ._trace import Trace

__version__ = VERSION

__all__ = [
    "Attention",
    "AttentionShares",
    "Attribution",
    "Cache",
    "Change",
    "Circuit",
    "Config",
    "Direction",
    "Edit",
    "Evaluation",
    "Example",
    "FactoredMatrix",
    "Feature",
    "FeatureSweep",
    "Gradients",
    "Graph",
    "HookPoint",
    "InputError",
    "Lens",
    "Model",
    "Probe",
    "Probes",
    "Result",
    "Sae",
    "SaeQuality",
    "Sweep",
    "Trace",
    "Tracked",
    "add",
    "get_act_name",
    "get_num_threads",
    "heat_map",
    "interchange",
    "knockout",
    "patch",
    "project_out",
    "replace",
    "scale",
    "set_num_threads",
    "set_progress",
    "test_prompt",
    "zero",
]
__all__ += _without_model

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        _missing.refuse(name)
        raise AttributeError(f"module 'residuum' has no attribute {name!r}")
