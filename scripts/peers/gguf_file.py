"""A checkpoint as a file for llama.cpp."""

from pathlib import Path

import gguf
import torch
from transformers import AutoModelForCausalLM

from . import Result


def convert(name: str, file: str) -> Result:
    """Writes a Llama's weights in `bf16`. The file has no tokenizer, since only ids are given to it."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    config, partial = model.config, Path(f"{file}.part")
    writer = gguf.GGUFWriter(partial, "llama")
    for key, size in {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
    }.items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_float32("llama.rope.freq_base", config.rope_parameters["rope_theta"])
    writer.add_float32("llama.attention.layer_norm_rms_epsilon", config.rms_norm_eps)
    writer.add_string("tokenizer.ggml.model", "none")

    their_names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    # Rotary pairs a head's two halves here, and neighbouring dimensions there.
    paired = torch.arange(config.head_dim).view(2, -1).T.flatten()
    for own_name, parameter in model.named_parameters():
        their_name, values = f"{their_names[own_name.removesuffix('.weight')]}.weight", parameter.detach()
        if ".q_proj" in own_name or ".k_proj" in own_name:
            values = values.view(-1, config.head_dim, config.hidden_size)[:, paired].flatten(0, 1)
        is_matrix = values.ndim == 2
        stored = values.view(torch.int16) if is_matrix else values.float()
        writer.add_tensor(their_name, stored.numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16 if is_matrix else None)
    for write in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file):
        write()
    writer.close()
    partial.rename(file)
    return {}
