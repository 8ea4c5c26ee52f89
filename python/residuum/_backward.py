"""Backward hooks. There is no autograd, so a pass's output has a `backward` of its own."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ._arrays import ArrayLike, Floats, floats
from ._hooks import Hook, HookPoint, positional
from ._native import InputError
from ._trace import Trace


class Differentiable(np.ndarray[Any, Any]):
    """The logits or the loss of a pass with backward hooks."""

    _backward: Callable[[Floats], None] | None = None

    def backward(self, gradient: ArrayLike = 1.0) -> None:
        """Call the hooks, from the last site to the first. `gradient` is your metric's, with respect to this array."""
        if self._backward is None or np.shape(gradient) != self.shape:
            raise InputError(
                "there is no autograd: call `backward()` on the loss, or `backward(gradient)` on the logits themselves "
                "with your metric's gradient in their shape; `model.gradients(task)` does it for a logit difference"
            )
        self._backward(floats(gradient, "the gradient"))


def _of_loss(trace: Trace) -> Floats:
    """The gradient of the mean next-token loss with respect to the logits."""
    logits: Floats = trace.resume()
    gradient: Floats = np.exp(logits - logits.max(-1, keepdims=True))
    gradient /= gradient.sum(-1, keepdims=True)
    counts = np.zeros(logits.shape[:2], np.float32)
    for own, count, tokens, template in zip(gradient, counts, trace._prompts or [], trace._templates, strict=True):
        own[np.arange(len(tokens) - 1), tokens[1:]] -= 1
        count[:-1] = np.isin(np.arange(1, len(tokens)), template, invert=True)
    return gradient * (counts / counts.sum())[..., None]


def with_backward(output: Any, is_loss: bool, trace: Trace, hooks: list[tuple[str, Hook]]) -> Differentiable:
    names = trace._sites.select([name for name, _ in hooks])

    def backward(gradient: Floats) -> None:
        gradients = dict(
            trace.backward("logits", gradient * _of_loss(trace) if is_loss else gradient, names_filter=names)
        )
        for index, name in reversed(list(enumerate(names))):
            values = gradients[name].copy()
            for function in (function for own, function in hooks if own == name):
                returned = positional(function)(values, HookPoint(name, lengths=trace._lengths))
                values = values if returned is None else floats(returned, "a gradient").reshape(values.shape)
            # The backward pass is linear, so what a hook changes can be carried back on its own.
            if index and (change := values - gradients[name]).any():
                for earlier, more in trace.backward(name, change, names_filter=names[:index]).items():
                    gradients[earlier] = gradients[earlier] + more

    array = np.asarray(output).view(Differentiable)
    array._backward = backward
    # Otherwise `loss *= 2` would leave the gradients as they were.
    array.flags.writeable = False
    return array
