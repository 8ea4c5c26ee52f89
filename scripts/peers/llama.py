"""PyTorch on a large checkpoint of Llama's family, whose weights are held in `dtype`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import rotate_half

from . import Result, once


def project(x: Tensor, linear: Any) -> Tensor:
    return functional.linear(x, linear.weight.float())


def normalize(x: Tensor, norm: Any) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight.float(), norm.variance_epsilon)


def patch_each_head(model: Any, pair: dict[str, list[int]]) -> Tensor:
    """The logit difference for each layer and head.

    One matrix holds the clean prompt's rows, the corrupt prompt's, and the last position's row for
    every head that has been patched so far. So each weight is read once.
    """
    config, length = model.config, len(pair["clean"])
    heads, group = config.num_attention_heads, config.num_attention_heads // config.num_key_value_heads
    prompt_rows, last = 2 * length, length - 1
    stream = model.model.embed_tokens(torch.tensor(pair["clean"] + pair["corrupt"])).float()
    for layer in model.model.layers:
        attention, mlp, rows = layer.self_attn, layer.mlp, len(stream)
        positions = torch.tensor(2 * list(range(length)) + [last] * (rows - prompt_rows))
        cos, sin = (part[0, :, None] for part in model.model.rotary_emb(stream, positions[None]))
        normed = normalize(stream, layer.input_layernorm)
        q, k, v = (
            project(normed, linear).unflatten(1, (-1, attention.head_dim))
            for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = (x * cos + rotate_half(x) * sin for x in (q, k))
        k, v = (x.repeat_interleave(group, dim=1) for x in (k, v))

        by_prompt = (x[:prompt_rows].unflatten(0, (2, length)).transpose(1, 2) for x in (q, k, v))
        clean_z, corrupt_z = functional.scaled_dot_product_attention(*by_prompt, is_causal=True).transpose(1, 2)
        # A patched row attends to the clean prompt's earlier positions, and to itself.
        own_q, own_k, own_v = (x[prompt_rows:] for x in (q, k, v))
        scores = [torch.einsum("rhd,phd->rhp", own_q, k[:last]), (own_q * own_k).sum(-1, keepdim=True)]
        pattern = (torch.cat(scores, -1) * attention.scaling).softmax(-1)
        later_z = torch.einsum("rhp,phd->rhd", pattern[..., :last], v[:last]) + pattern[..., last:] * own_v
        patched_z = torch.where(torch.eye(heads, dtype=torch.bool)[..., None], corrupt_z[last], clean_z[last])

        z = torch.cat([clean_z, corrupt_z, later_z, patched_z]).flatten(1)
        stream = torch.cat([stream, stream[last].expand(heads, -1)]) + project(z, attention.o_proj)
        normed = normalize(stream, layer.post_attention_layernorm)
        neurons = functional.silu(project(normed, mlp.gate_proj)) * project(normed, mlp.up_proj)
        stream = stream + project(neurons, mlp.down_proj)
    answer, foil = model.lm_head.weight[pair["answer"] + pair["foil"]].float()
    return (normalize(stream[prompt_rows:], model.model.norm) @ (answer - foil)).view(-1, heads)


def load(folder: str, dtype: str) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    # One token touches every weight, so that the timed work meets no page fault there.
    model(torch.tensor([[0]]))
    return model


@torch.no_grad()
def forward(folder: str, dtype: str, tokens: list[int]) -> Result:
    model = load(folder, dtype)
    return once(lambda: model(torch.tensor([tokens]), logits_to_keep=1, use_cache=False).logits.max())


@torch.no_grad()
def sweep(folder: str, dtype: str, pair: dict[str, list[int]]) -> Result:
    """Every head, at the last position. It computes in f32, and widens each matrix when its turn comes."""
    model = load(folder, dtype)
    return once(lambda: patch_each_head(model, pair))
