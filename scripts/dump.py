"""Writes a transformers model's activations as a dump for `residuum verify --against`.

python dump.py --model openai-community/gpt2 --prompt "Hello, world" --out dump.safetensors
residuum verify --model openai-community/gpt2 --prompt "Hello, world" --against dump.safetensors
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

# The modules of each family: layers, final norm, attention output, MLP input and MLP output.
MODULES = {
    "gpt2": ("h", "ln_f", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
    "gpt_neox": ("layers", "final_layer_norm", "attention.dense", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
}
LLAMA = ("layers", "norm", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def record(model: Any, tokens: list[int]) -> dict[str, Tensor]:
    family, body, dump = model.config.model_type, model.base_model, {}
    layers, norm, attn_out, mlp_in, mlp_out = MODULES.get(family, LLAMA)

    def watch(module: Any, before: str = "", after: str = "") -> None:
        module.register_forward_hook(lambda _, x, y: dump.update({before: x[0].clone(), after: y.clone()}))

    watch(model.get_input_embeddings(), after="hook_embed")
    watch(body.get_submodule(norm), before="ln_final.hook_in")
    for number, layer in enumerate(body.get_submodule(layers)):
        at, part = f"blocks.{number}.", layer.get_submodule
        watch(layer, at + "hook_resid_pre", at + "hook_resid_post")
        watch(part(attn_out), at + "attn.hook_z", at + "hook_attn_out")
        watch(part(mlp_in), after=at + "mlp.hook_pre")
        watch(part(mlp_out), at + "mlp.hook_post", at + "hook_mlp_out")
        if family in MODULES:
            watch(part("attn.c_attn" if family == "gpt2" else "attention.query_key_value"), after=at + "qkv")
        else:
            for which in "qkv":
                watch(part(f"self_attn.{which}_proj"), after=f"{at}attn.hook_{which}")

    output = model(torch.tensor([tokens]), output_attentions=True, use_cache=False)
    for number, pattern in enumerate(output.attentions or []):
        at = f"blocks.{number}."
        dump[at + "attn.hook_pattern"] = pattern
        if family in MODULES:
            # GPT-2 lays out all the queries first, and GPT-NeoX each head's query, key and value.
            groups = 1 if family == "gpt2" else model.config.num_attention_heads
            fused = dump.pop(at + "qkv").unflatten(-1, (groups, 3, -1))
            dump |= {f"{at}attn.hook_{which}": fused[..., i, :].flatten(-2) for i, which in enumerate("qkv")}
    dump["logits"] = output.logits
    return {name: values.contiguous().clone() for name, values in dump.items() if name}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt")
    prompt.add_argument("--tokens", type=lambda text: [int(token) for token in text.split(",")])
    parser.add_argument("--precision", choices=DTYPES, default="f32")
    parser.add_argument("--out", type=Path, required=True, help="a file that does not exist yet")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} exists")
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=DTYPES[args.precision], attn_implementation="eager")
    tokens = args.tokens or AutoTokenizer.from_pretrained(args.model)(args.prompt).input_ids
    with torch.no_grad():
        dump = record(model.eval(), tokens)
    partial = args.out.with_name(args.out.name + ".partial")
    try:
        save_file(dump, partial)
        partial.rename(args.out)
    finally:
        partial.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
