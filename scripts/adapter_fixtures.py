"""Writes `tests/fixtures/adapters/`: random LoRA adapters of the tiny checkpoints, and peft's logits under each.

    python scripts/adapter_fixtures.py

It needs torch, transformers and peft.
"""

import json
import os
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

OUT = Path("tests/fixtures/adapters")
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6]
ADDED_TOKENS = 3
# Each adapter's base in `tests/reference`, and its settings.
ADAPTERS: dict[str, tuple[str, dict[str, Any]]] = {
    "fan-in-fan-out": (
        "tiny/gpt2-relu",
        {"target_modules": ["c_attn", "c_proj", "wte"], "fan_in_fan_out": True, "bias": "all"},
    ),
    "fused-by-head": ("tiny/neox-parallel", {"target_modules": "all-linear"}),
    "fused-in-turn": ("families/phi3", {"target_modules": ["qkv_proj", "gate_up_proj", "lm_head"]}),
    "ranks-by-module": (
        "tiny/qwen3",
        {
            "target_modules": "all-linear",
            "use_rslora": True,
            "rank_pattern": {"v_proj": 5, r"layers\.1\..*down_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 7, "proj": 100},
            "modules_to_save": ["post_attention_layernorm"],
        },
    ),
    "saved-embedding": ("families/smollm3", {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens"]}),
    "added-tokens": ("families/smollm3", {"target_modules": ["up_proj"], "layers_to_transform": [1]}),
}


def base_model(name: str, base: str) -> Any:
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    if name == "added-tokens":
        model.resize_token_embeddings(model.config.vocab_size + ADDED_TOKENS, mean_resizing=False)
    return model


@torch.no_grad()
def write(name: str) -> list[float]:
    """Saves an adapter, and gives the last logits in `f64` once peft has loaded it again."""
    base, settings = f"tests/reference/{ADAPTERS[name][0]}", ADAPTERS[name][1]
    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=3, **settings)
    model = peft.get_peft_model(base_model(name, base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    model.bfloat16().save_pretrained(OUT / name, save_embedding_layers=name == "added-tokens")
    (OUT / name / "README.md").unlink()
    loaded = peft.PeftModel.from_pretrained(base_model(name, base), OUT / name).double().eval()
    return [round(logit, 6) for logit in loaded(torch.tensor([TOKENS])).logits[0, -1].tolist()]


if __name__ == "__main__":
    # Each config names its base by a path from the repository's root, where the tests run.
    os.chdir(Path(__file__).parents[1])
    logits = {name: write(name) for name in ADAPTERS}
    (OUT / "logits.json").write_text(json.dumps({"tokens": TOKENS, "last": logits}) + "\n")
