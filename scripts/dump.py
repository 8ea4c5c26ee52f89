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

LAST_PROJECTIONS = ("o_proj", "out_proj", "c_proj", "dense", "down_proj", "dense_4h_to_h", "fc2", "fc_out")
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


def record(model: Any, tokens: list[int], has_patterns: bool = True) -> dict[str, Tensor]:
    """Each module's output under the module's name, and those inputs that are no module's output."""
    dump: dict[str, Tensor] = {}

    def keep(name: str, inputs: tuple[Any, ...], output: Any) -> None:
        if name.endswith(("c_attn", "query_key_value")):
            # GPT-2 lays out all the queries first, and GPT-NeoX each head's query, key and value.
            groups = 1 if name.endswith("c_attn") else model.config.num_attention_heads
            for which, part in zip("qkv", output.unflatten(-1, (groups, 3, -1)).unbind(-2), strict=True):
                dump[f"{name}.{which}_proj"] = part.flatten(-2).clone()
        elif isinstance(output, Tensor):
            dump[name] = output.clone()
        if name.endswith(LAST_PROJECTIONS):
            dump[name + ".input"] = inputs[0].clone()

    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, x, y, name=name: keep(name, x, y))
    result = model(torch.tensor([tokens]), output_attentions=has_patterns, output_hidden_states=True, use_cache=False)
    dump |= {f"hidden_states.{layer}": stream for layer, stream in enumerate(result.hidden_states)}
    # A DeltaNet has no pattern, and so no place in that list.
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or [""] * config.num_hidden_layers
    layers = (layer for layer, own in enumerate(types) if own != "linear_attention")
    dump |= {f"blocks.{next(layers)}.attn.hook_pattern": pattern for pattern in result.attentions or []}
    dump["logits"] = result.logits
    return {name: values.contiguous().clone() for name, values in dump.items()}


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
