"""TransformerLens's Jacobian lens, on GPT-2."""

import time
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
from safetensors.torch import load_file
from transformer_lens import TransformerBridge
from transformer_lens.tools.analysis import JacobianLens

from . import GPT2, Result
from .passes import projection


@cache
def packed(weight: torch.Tensor, is_transposed: bool) -> Any:
    weight = weight.detach().T.contiguous() if is_transposed else weight.detach()
    return projection(weight, torch.zeros(weight.shape[1]), True)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, weight: torch.Tensor, is_transposed: bool) -> Any:
        context.back = packed(weight, not is_transposed)
        return packed(weight, is_transposed)(x)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> Any:
        return context.back(gradients[0].contiguous()), None, None


class OnOneDnn(torch.overrides.TorchFunctionMode):
    """Sends each projection and its backward pass to oneDNN, where PyTorch would call MKL."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.addmm:
            return Product.apply(*arguments[1:], False) + arguments[0]
        if function is torch.nn.functional.linear and arguments[2] is not None:
            return Product.apply(*arguments[:2], True) + arguments[2]
        return function(*arguments, **(keywords or {}))


def fit(library: str, text: str, length: int, ours: str) -> Result:
    """Fits on one sequence, and gives the largest difference from the lens in the file `ours`."""
    model = TransformerBridge.boot_transformers(GPT2, device="cpu")
    start = time.perf_counter()
    with OnOneDnn() if library == "oneDNN" else nullcontext():
        lens = JacobianLens.fit(model, [text], corpus="one sequence", max_seq_len=length)
    seconds, own = time.perf_counter() - start, load_file(ours)
    gap = max(float((own[f"J.{layer}"] - matrix).abs().max()) for layer, matrix in lens.jacobians.items())
    return {"seconds": seconds, "gap": gap}
