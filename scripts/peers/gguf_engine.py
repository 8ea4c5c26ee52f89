"""llama.cpp, through the C interface of llama-cpp-python, with its default settings."""

import itertools
import random
from pathlib import Path

import llama_cpp

from . import Result, typical

# Each sequence has room for this many tokens after its prompt.
SPARE = 256


def convert(name: str, file: str) -> Result:
    """Writes a Llama's weights in `bf16`. The file has no tokenizer, since only ids are given to it."""
    import gguf
    import torch
    from transformers import AutoModelForCausalLM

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


class Sequences:
    def __init__(self, file: str, count: int, length: int, threads: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(file.encode(), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_threads, options.n_threads_batch = count, threads, threads
        options.n_ctx = options.n_batch = count * (length + SPARE)
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.batch, self.count = llama_cpp.llama_batch_init(count * length, 0, 1), count

    def run(self, start: int, end: int) -> None:
        """Cuts every sequence at `start`, and runs it up to `end`, for the last position's logits."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), -1, start, -1)
        batch = self.batch
        batch.n_tokens = self.count * (end - start)
        for row, (sequence, position) in enumerate(itertools.product(range(self.count), range(start, end))):
            batch.token[row], batch.pos[row], batch.logits[row] = random.randrange(9999), position, position + 1 == end
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        llama_cpp.llama_synchronize(self.context)


def prompts(file: str, count: int, length: int, threads: int) -> Result:
    sequences = Sequences(file, count, length, threads)
    return typical(lambda: sequences.run(0, length))


def step(file: str, count: int, length: int, threads: int) -> Result:
    sequences = Sequences(file, count, length, threads)
    sequences.run(0, length)
    return typical(lambda: sequences.run(length, length + 1))
