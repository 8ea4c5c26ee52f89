"""Sweeps of GPT-2's heads, by TransformerLens and by hand. `at` is all, last or each."""

import itertools
import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import GPT2, STARTED, Result, once
from .passes import projection


class Pairs:
    """A task's prompts as token ids, one row for each."""

    def __init__(self, task: str) -> None:
        tokenizer = AutoTokenizer.from_pretrained(GPT2)
        rows = [json.loads(line) for line in Path(task).read_text().splitlines()]

        def ids(key: str) -> Tensor:
            return torch.tensor(tokenizer([row[key] for row in rows]).input_ids)

        self.clean, self.corrupt = ids("clean"), ids("corrupt")
        self.contrast = torch.cat([ids("answer"), ids("foil")], dim=1)

    def metric(self, logits: Tensor) -> Tensor:
        answer, foil = logits[:, -1].gather(1, self.contrast).unbind(1)
        return (answer - foil).mean()


def start_of_lens() -> Result:
    from transformer_lens import TransformerBridge

    TransformerBridge.boot_transformers(GPT2, device="cpu")
    return {"seconds": time.perf_counter() - STARTED}


@torch.no_grad()
def with_lens(task: str, at: str) -> Result:
    """TransformerLens's own patching functions, or a hook where it has none."""
    from transformer_lens import TransformerBridge, patching

    pairs, model = Pairs(task), TransformerBridge.boot_transformers(GPT2, device="cpu")

    def patch_last(cache: Any, layer: int, head: int) -> Tensor:
        site = f"blocks.{layer}.attn.hook_z"

        def replace(z: Tensor, hook: object) -> Tensor:
            z[:, -1, head] = cache[site][:, -1, head]
            return z

        return pairs.metric(model.run_with_hooks(pairs.clean, fwd_hooks=[(site, replace)]))

    def sweep() -> Tensor:
        cache = model.run_with_cache(pairs.corrupt)[1]
        if at == "all":
            return patching.get_act_patch_attn_head_out_all_pos(model, pairs.clean, cache, pairs.metric)
        if at == "each":
            grid = patching.get_act_patch_attn_head_out_by_pos(model, pairs.clean, cache, pairs.metric)
            return grid.permute(0, 2, 1)
        cells = itertools.product(range(model.cfg.n_layers), range(model.cfg.n_heads))
        return torch.stack([patch_last(cache, layer, head) for layer, head in cells])

    return once(sweep)


@dataclass
class Kept:
    """What a layer leaves for resuming. All but `mid` are [prompt, head, position, d_head]."""

    keys: Tensor
    values: Tensor
    z: Tensor
    mid: Tensor


class Layer:
    def __init__(self, block: Any, onednn: bool) -> None:
        self.block, self.heads = block, block.attn.num_heads
        attn, mlp = block.attn, block.mlp
        self.qkv, self.out, self.up, self.down = (
            projection(part.weight, part.bias, onednn, gelu=part is mlp.c_fc)
            for part in (attn.c_attn, attn.c_proj, mlp.c_fc, mlp.c_proj)
        )

    def attention(self, x: Tensor, past: Kept | None = None, start: int = 0, last: bool = False) -> Kept:
        """`x` holds the positions from `start` on, for one or more copies of `past`'s prompts."""
        parts = self.qkv(self.block.ln_1(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if past is not None and start > 0:
            copies = (len(x) // len(past.keys), 1, 1, 1)
            k = torch.cat([past.keys[:, :, :start].repeat(copies), k], dim=2)
            v = torch.cat([past.values[:, :, :start].repeat(copies), v], dim=2)
        if last:
            q, x = q[:, :, -1:], x[:, -1:]
        queries, keys = q.shape[2], k.shape[2]
        visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        z = functional.scaled_dot_product_attention(q, k, v, visible)
        return Kept(k, v, z, x + self.out(z.transpose(1, 2).flatten(2)))

    def mlp(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(self.block.ln_2(x)))


@torch.no_grad()
def by_hand(task: str, at: str, library: str, dtype: str) -> Result:
    """PyTorch written for this one sweep, on MKL or oneDNN.

    It resumes at the patched layer with that layer's heads as one batch, adds only each head's
    change, reuses the keys and values before the first changed position, finishes the last layer
    for the last position alone, and forms one logit difference in place of the logits.
    """
    pairs = Pairs(task)
    body = AutoModelForCausalLM.from_pretrained(GPT2, dtype=dtype).eval().transformer
    layers = [Layer(block, library == "oneDNN") for block in body.h]
    answer, foil = body.wte(pairs.contrast).unbind(1)
    count, length = pairs.clean.shape

    def record(tokens: Tensor) -> list[Kept]:
        x, kept = body.wte(tokens) + body.wpe.weight[:length], []
        for layer in layers:
            kept.append(layer.attention(x))
            x = layer.mlp(kept[-1].mid)
        return kept

    def cells(clean: list[Kept], donor: list[Kept], number: int, span: range) -> Tensor:
        layer, start = layers[number], span.start
        change = (donor[number].z - clean[number].z)[:, :, start:]
        change[:, :, len(span) :] = 0
        w_o = layer.block.attn.c_proj.weight.unflatten(0, (layer.heads, -1))
        x = (clean[number].mid[:, start:] + torch.einsum("bhpd,hdm->hbpm", change, w_o)).flatten(0, 1)
        x = layer.mlp(x[:, -1:] if layer is layers[-1] else x)
        for later, past in list(zip(layers, clean, strict=True))[number + 1 :]:
            x = later.mlp(later.attention(x, past, start, last=later is layers[-1]).mid)
        return (body.ln_f(x[:, -1]).unflatten(0, (-1, count)) * (answer - foil)).float().sum(-1).mean(-1)

    def sweep() -> Tensor:
        clean, corrupt = record(pairs.clean), record(pairs.corrupt)
        first = int((pairs.clean != pairs.corrupt).any(0).int().argmax())
        last, numbers = range(length - 1, length), range(len(layers))
        if at != "each":
            span = last if at == "last" else range(first, length)
            return torch.stack([cells(clean, corrupt, number, span) for number in numbers])
        unchanged = [cells(clean, clean, numbers[-1], last)] * first
        spans = [range(position, position + 1) for position in range(first, length)]
        return torch.stack(
            [torch.stack(unchanged + [cells(clean, corrupt, n, span) for span in spans], 1) for n in numbers]
        )

    return once(sweep)
