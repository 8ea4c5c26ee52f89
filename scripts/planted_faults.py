"""Measures how often `residuum verify` is right about transformers, sound and with planted faults.

    python scripts/planted_faults.py RESIDUUM [--model ID] [--tokens N] [--text FILE]

The model must be a Llama whose heads share keys and values. Each engine is dumped through forward
hooks under transformers' own names, in full and as only its hidden states and logits.
"""

import argparse
import copy
import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama import modeling_llama as llama

from dump import record

TEXT = "When Mary and John went to the store, John gave a drink to Mary, who thanked him for it. "
LAYER = 7
Plant = Callable[[Any], Any]


def weights(name: str, change: Callable[[Tensor], Tensor]) -> Plant:
    def plant(model: Any) -> None:
        weight = model.model.layers[LAYER].get_submodule(name).weight
        weight.data = change(weight.data).contiguous()

    return plant


def borrowed(name: str) -> Plant:
    return lambda model: weights(name, lambda _: model.model.layers[LAYER + 1].get_submodule(name).weight.data)(model)


def setting(name: str, change: Callable[[Any], Any]) -> Plant:
    def plant(model: Any) -> None:
        for module in [module for module in model.modules() if hasattr(module, name)]:
            setattr(module, name, change(getattr(module, name)))

    return plant


def function(name: str, replacement: Callable[..., Any]) -> Plant:
    return lambda _: patch.object(llama, name, replacement).start()


def output(name: str, change: Callable[[Tensor], Tensor]) -> Plant:
    return lambda model: model.model.layers[LAYER].get_submodule(name).register_forward_hook(lambda _, x, y: change(y))


def mask(is_seen: Callable[[Tensor], Tensor]) -> Plant:
    attend = llama.eager_attention_forward

    def masked(module: Any, q: Tensor, k: Tensor, v: Tensor, _: Tensor, **options: Any) -> Any:
        positions = torch.arange(q.shape[2])
        return attend(module, q, k, v, is_seen(positions[:, None] - positions).to(q.dtype).log(), **options)

    return function("eager_attention_forward", masked)


def base(new: float) -> Plant:
    return setting("inv_freq", lambda old: new ** -(torch.arange(len(old)) / len(old)))


def one_value(values: Tensor) -> Tensor:
    values[0, -1, 5] += values[0, -1].abs().max()
    return values


ROTATED, NORMED = "hook_rot_q", "0.attn.hook_in"
# Each fault, the end of the name of the site where it arises, and a word of its cause if it has one.
FAULTS: dict[str, tuple[Plant, str, str]] = {
    "rotary base": (base(1e4), ROTATED, "base is 10000"),
    "rotary scaling": (setting("inv_freq", lambda old: old / 2), ROTATED, "divided by 2"),
    "rotary direction": (setting("inv_freq", lambda old: -old), ROTATED, "other way"),
    "no rotation": (setting("inv_freq", lambda old: old * 0), ROTATED, "left out"),
    "epsilon times 10": (setting("variance_epsilon", lambda old: old * 10), NORMED, "epsilon"),
    "epsilon over 10": (setting("variance_epsilon", lambda old: old / 10), NORMED, "epsilon"),
    "no gain": (weights("input_layernorm", torch.ones_like), "7.attn.hook_in", "gain is left out"),
    "gain plus 1": (weights("post_attention_layernorm", lambda w: w + 1), "7.mlp.hook_in", "too large"),
    "next layer's gain": (borrowed("input_layernorm"), "7.attn.hook_in", "layer 8"),
    "next layer's matrix": (borrowed("mlp.up_proj"), "7.mlp.hook_pre_linear", "layers.8"),
    "W_V times 1.01": (weights("self_attn.v_proj", lambda w: w * 1.01), "7.attn.hook_v", "times"),
    "W_down times 1.01": (weights("mlp.down_proj", lambda w: w * 1.01), "7.hook_mlp_out", "times"),
    "W_O transposed": (weights("self_attn.o_proj", lambda w: w.T), "7.hook_attn_out", "transposed"),
    "rows of W_Q permuted": (
        weights("self_attn.q_proj", lambda w: w.view(-1, 2, 32, w.shape[1]).transpose(1, 2).reshape(w.shape)),
        "7.attn.hook_q",
        "permuted",
    ),
    "heads of W_K rotated": (weights("self_attn.k_proj", lambda w: w.roll(64, 0)), "7.attn.hook_k", "order"),
    "last inputs dropped": (
        weights("mlp.down_proj", lambda w: torch.cat([w[:, :-16], 0 * w[:, -16:]], 1)),
        "7.hook_mlp_out",
        "",
    ),
    "one value": (output("mlp.gate_proj", one_value), "7.mlp.hook_pre", ""),
    "stray bias": (output("self_attn.o_proj", lambda y: y + 0.05 * y[0, -1].std()), "7.hook_attn_out", ""),
    "GELU for SiLU": (setting("act_fn", lambda _: torch.nn.GELU()), "0.mlp.hook_post", "GELU"),
    "scores unscaled": (setting("scaling", lambda _: 1.0), "0.attn.hook_pattern", "scaled by 1,"),
    "scores times 1.05": (setting("scaling", lambda old: old * 1.05), "0.attn.hook_pattern", ""),
    "window of 8": (mask(lambda back: (back >= 0) & (back < 8)), "0.attn.hook_pattern", "8 keys"),
    "mask off by one": (mask(lambda back: back >= -1), "0.attn.hook_pattern", ""),
    "groups by remainder": (function("repeat_kv", lambda x, n: x.repeat(1, n, 1, 1)), "0.attn.hook_pattern", "mod"),
}
# The type of each engine's weights, that of its products, and what `verify` is told.
ENGINES = {
    "f32": (torch.float32, None, "f32"),
    "f16": (torch.float16, None, "f16"),
    "bf16": (torch.bfloat16, None, "bf16"),
    "bf16 products": (torch.float32, torch.bfloat16, "products=bf16"),
}


def dumps_of(model: Any, tokens: list[int], products: Any) -> dict[str, dict[str, Tensor]]:
    rotated: list[tuple[Tensor, Tensor]] = []
    rotate = llama.apply_rotary_pos_emb

    def rotate_and_keep(*arguments: Any) -> Any:
        rotated.append(rotate(*arguments))
        return rotated[-1]

    with patch.object(llama, "apply_rotary_pos_emb", rotate_and_keep), torch.autocast("cpu", products, bool(products)):
        # The patterns of 2,048 tokens would take gigabytes.
        full = record(model, tokens, has_patterns=len(tokens) <= 512)
    for layer, (q, k) in enumerate(rotated):
        full |= {f"blocks.{layer}.attn.hook_rot_q": q.contiguous(), f"blocks.{layer}.attn.hook_rot_k": k.contiguous()}
    return {"full": full, "sparse": {name: full[name] for name in full if name.startswith(("hidden_states", "logits"))}}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=14)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--faults", nargs="*", choices=FAULTS, default=list(FAULTS))
    args = parser.parse_args()
    text = args.text.read_text()[: 20 * args.tokens] if args.text else TEXT * args.tokens
    tokens = AutoTokenizer.from_pretrained(args.model)(text).input_ids[: args.tokens]
    counts: Counter[str] = Counter()
    for engine in args.engines:
        dtype, products, precision = ENGINES[engine]
        sound = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype, attn_implementation="eager")
        for fault in ["none", *args.faults]:
            plant, site, word = FAULTS.get(fault, (lambda _: None, "", ""))
            model = copy.deepcopy(sound)
            plant(model)
            dumps = dumps_of(model, tokens, products)
            patch.stopall()
            for kind, dump in dumps.items():
                with tempfile.NamedTemporaryFile() as file:
                    save_file(dump, file.name)
                    line = ["verify", "--json", "--model", args.model, "--tokens", ",".join(map(str, tokens))]
                    line += ["--against", file.name, "--precision", precision]
                    found = json.loads(subprocess.run([args.command, *line], capture_output=True).stdout)
                first, causes = found["first_divergence"] or "", found["causes"]
                counts[f"{kind}, {'broken' if site else 'sound'} engines called {found['verdict']}"] += 1
                if site and kind == "full":
                    counts["full, placed in their step"] += first.endswith(site)
                    counts["full, with a usual cause"] += bool(word)
                    counts["full, with that cause first"] += bool(word and causes and word in causes[0])
                print(engine, fault, kind, found["verdict"], found["resolution"], first, causes, sep=" | ", flush=True)
    print(*(f"{what}: {count}" for what, count in sorted(counts.items())), sep="\n")


if __name__ == "__main__":
    main()
