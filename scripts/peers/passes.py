"""PyTorch's forward pass, and its matrix product."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM

from . import Result, typical

# The weights in all the copies of a matrix, as in `benches/speed/matmul.rs`.
POOL = 85_000_000


def projection(weight: Tensor, bias: Tensor, onednn: bool, gelu: bool = False) -> Callable[[Tensor], Tensor]:
    """`x @ weight + bias`: on MKL, or on oneDNN with the weights packed now and GELU fused."""
    if onednn:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.T.contiguous(), 512)
        after: tuple[str, list[float], str] = ("gelu", [], "tanh") if gelu else ("none", [], "")
        return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, *after)

    def apply(x: Tensor) -> Tensor:
        y = torch.addmm(bias, x.flatten(0, -2), weight).unflatten(0, x.shape[:-1])
        return functional.gelu(y, approximate="tanh") if gelu else y

    return apply


@torch.no_grad()
def forward(name: str, length: int) -> Result:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    tokens = torch.randint(1000, (1, length))
    return typical(lambda: model(tokens, use_cache=False, logits_to_keep=1))


def matmul(rows: int, inputs: int, outputs: int) -> Result:
    """oneDNN's product. It takes turns among copies of the weights, so that they come from memory."""
    x, weight, bias = torch.rand(rows, inputs), torch.rand(inputs, outputs), torch.zeros(outputs)
    copies = itertools.cycle([projection(weight, bias, onednn=True) for _ in range(POOL // weight.numel())])
    return typical(lambda: next(copies)(x))
