"""Random weights in the shapes of the newer families' smallest models, as a checkpoint and as a GGUF."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

from . import Result

HEADS_OF_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 256, "global_head_dim": 512}
HEADS_OF_QWEN = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 256}
# Each model's `model_type`, and where it departs from transformers' defaults. The last two have a part of
# their layers, since all would not fit beside each other on a small machine.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        HEADS_OF_QWEN
        | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 24, "tie_word_embeddings": True}
        | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    ),
    "Gemma-4-E2B": (
        "gemma4_text",
        HEADS_OF_GEMMA
        | {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "final_logit_softcapping": 30.0}
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True},
    ),
    "SmolLM3-3B": ("smollm3", {}),
    "OLMo-3-7B": ("olmo3", {"vocab_size": 100278, "num_hidden_layers": 8}),
    "gpt-oss-20b": ("gpt_oss", {"num_local_experts": 32, "num_hidden_layers": 4}),
}


def as_mxfp4(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """gpt-oss's tensors as they are published: each expert's weights are blocks of 32 in four bits, with a scale."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 120, dtype=torch.uint8)
    return tensors


def write(name: str, folder: str, llama_cpp: str) -> Result:
    """Fills a new folder. The GGUF is by the converter in llama.cpp's source, and has no tokenizer."""
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    import conversion
    import gguf
    from safetensors.torch import save_file

    model_type, settings = SHAPES[name]
    config = transformers.AutoConfig.for_model(model_type, **settings, dtype="bfloat16")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    tensors = {key: own for key, own in model.state_dict().items() if key not in model.all_tied_weights_keys}
    if model_type == "gpt_oss":
        config.quantization_config = {"quant_method": "mxfp4"}
        tensors = as_mxfp4(tensors)
    # Drawing every weight would take minutes. The length is a prime, so that no two rows are alike.
    block = (0.02 * torch.randn(16_777_259)).bfloat16()
    for key, own in tensors.items():
        if own.is_meta:
            values = block.roll(hash(key) % len(block)).repeat(own.numel() // len(block) + 1)[: own.numel()]
            tensors[key] = values.view(own.shape) + 1 if own.ndim == 1 else values.view(own.shape).clone()
    config.save_pretrained(folder)
    save_file(tensors, Path(folder, "model.safetensors"))
    del tensors

    # Gemma's converter counts the tokens there, and nothing else of a tokenizer is read.
    counted = Path(folder, "tokenizer.json")
    counted.write_text(json.dumps({"model": {"vocab": [""] * config.vocab_size}, "added_tokens": []}))
    converter = conversion.get_model_class(config.architectures[0])
    converter.set_vocab = lambda self: self.gguf_writer.add_tokenizer_model("none")
    converter.no_mtp = True
    stated = settings | json.loads(Path(folder, "config.json").read_text())
    converter = converter(Path(folder), gguf.LlamaFileType.MOSTLY_BF16, Path(f"{folder}.part"), hparams=stated)
    converter.gguf_writer.add_vocab_size(config.vocab_size)
    converter.write()
    counted.unlink()
    Path(f"{folder}.part").rename(f"{folder}.gguf")
    return {}
