"""Writes `tests/fixtures/gguf/` with llama.cpp's own converter, block formats and tokenizers.

    python scripts/gguf_fixtures.py LLAMA_CPP_SOURCE

It needs torch, transformers, sentencepiece and llama-cpp-python.
"""

import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import sentencepiece
import torch
import transformers
from safetensors.numpy import save_file

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]
import conversion  # noqa: E402
import gguf  # noqa: E402
import llama_cpp  # noqa: E402

ROOT = Path(__file__).parents[1]
OUT = ROOT / "tests/fixtures/gguf"
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
SIZES = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": None}
SIZES |= {"max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 1, "intermediate_size": 12}
GEMMA = GROUPED | {"head_dim": 12, "query_pre_attn_scalar": 12, "sliding_window": 5}
EXPERTS = GROUPED | {"num_experts_per_tok": 2}
SCALED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 8}
LLAMA3 = SCALED | {"rope_type": "llama3", "low_freq_factor": 0.2, "high_freq_factor": 1.0}
LONG: dict[str, Any] = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [4.0] * 3}
LONG |= {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 16}
BY_LAYER = {
    "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
}
OLMO3 = BY_LAYER | {"full_attention": SCALED | {"rope_type": "yarn", "attention_factor": 1.3, "beta_fast": 16}}
GEMMA4 = GROUPED | {"head_dim": 8, "global_head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 3.0}
GEMMA4 |= {"num_hidden_layers": 4, "vocab_size_per_layer_input": 11, "hidden_size_per_layer_input": 0}
BY_TURNS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
SHARING = {"hidden_size_per_layer_input": 4, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
BESIDE = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}
BESIDE |= {"attention_k_eq_v": True, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
QWEN35 = GROUPED | {"head_dim": 16, "num_hidden_layers": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
QWEN35 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SHARED = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 4}
# Each file's `model_type`, and its settings.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma": ("gemma", GROUPED | {"head_dim": 12}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": BY_LAYER}),
    "gemma4": ("gemma4_text", GEMMA4 | BY_TURNS | SHARING),
    "gemma4-moe": ("gemma4_text", GEMMA4 | BY_TURNS | BESIDE),
    "gpt-oss": ("gpt_oss", EXPERTS | {"num_local_experts": 3, "head_dim": 8, "sliding_window": 5}),
    "gpt2": ("gpt2", {"n_ctx": 32}),
    "gptneox": ("gpt_neox", {"intermediate_size": 12, "rotary_pct": 0.5}),
    "llama": ("llama", GROUPED | {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mixtral": ("mixtral", EXPERTS | {"num_local_experts": 3}),
    "olmo2": ("olmo2", GROUPED),
    "olmo3": ("olmo3", GROUPED | {"num_hidden_layers": 4, "sliding_window": 5, "rope_parameters": OLMO3}),
    "olmoe": ("olmoe", EXPERTS | {"num_experts": 3}),
    "phi2": ("phi", {"intermediate_size": 64}),
    "phi3": ("phi3", GROUPED | {"rope_parameters": LONG, "original_max_position_embeddings": 16, "sliding_window": 7}),
    "qwen2": ("qwen2", GROUPED | {"rope_parameters": SCALED | {"rope_type": "yarn"}, "tie_word_embeddings": True}),
    "qwen3": ("qwen3", GROUPED | {"head_dim": 12}),
    "qwen35": ("qwen3_5_text", QWEN35),
    "qwen35moe": ("qwen3_5_moe_text", QWEN35 | SHARED),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 8, "norm_topk_prob": True}),
    "smollm3": ("smollm3", GROUPED | {"num_hidden_layers": 4}),
}
TEXTS = ["When Mary went", " to  the\n\npark, 12345 keys' I'LL", "naïve 日本 🙂", "<s>John</s>\n an", "a\t\r\n b/\n"]


@torch.no_grad()
def convert(name: str, out: Path, **options: Any) -> list[float]:
    """Writes a tiny random model, and gives its last logits as transformers computes them in `f64`."""
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    torch.manual_seed(0)
    for own_name, parameter in model.named_parameters():
        starts_at_one = name in ("gemma", "gemma2", "gemma3") or ("qwen35" in name and "linear_attn" not in own_name)
        is_gain = parameter.ndim == 1 and own_name.endswith(("weight", "scale")) and not starts_at_one
        parameter.normal_(float(is_gain), 0.3)
    for own_name, buffer in model.named_buffers():
        if own_name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.0)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Gemma 3's converter counts the tokens there, and nothing else of a tokenizer is read.
        counted = {"model": {"vocab": [""] * config.vocab_size}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(counted))
        converter = conversion.get_model_class(type(model).__name__)
        converter.set_vocab = converter._set_vocab_none
        converter.no_mtp = True
        # GPT-NeoX's converter knows only the older spelling of a setting.
        stated = settings | config.to_dict()
        converter(Path(folder), gguf.LlamaFileType.ALL_F32, out, eager=True, hparams=stated, **options).write()
    model.set_experts_implementation("eager")
    return [round(logit, 6) for logit in model.double()(torch.tensor([TOKENS])).logits[0, -1].tolist()]


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def blocks() -> None:
    """Random bits, of which those blocks are kept whose weights are of a trained model's size."""
    random = np.random.default_rng(0)
    tensors: dict[str, Any] = {}
    for name in "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K MXFP4".split():
        kind = gguf.GGMLQuantizationType[name]
        length, size = gguf.GGML_QUANT_SIZES[kind]
        stored = random.integers(256, size=(4000, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            values = gguf.dequantize(stored, kind)
            largest = np.abs(values).max(axis=1)
        kept = np.flatnonzero((largest > 0.02) & (largest < 0.3))[: 768 // length]
        tensors |= {f"{name}.blocks": stored[kept], f"{name}.values": values[kept]}
    save_file(tensors, OUT / "blocks.safetensors")


def tokenizer_file(path: Path, model: str, tokens: list[str], family: str = "llama", **settings: Any) -> dict[str, Any]:
    """Writes a file with only a tokenizer, and gives the ids that llama.cpp then finds for each text."""
    writer = gguf.GGUFWriter(path, family)
    writer.add_name(family)
    writer.add_tokenizer_model(model)
    writer.add_token_list(tokens)
    writer.add_bos_token_id(tokens.index("<s>"))
    writer.add_eos_token_id(tokens.index("</s>"))
    for key, value in settings.items():
        getattr(writer, f"add_{key}")(value)
    finish(writer)
    theirs = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return {text: theirs.tokenize(text.encode(), special=True) for text in TEXTS}


def tokenizers() -> None:
    from tokenizers import ByteLevelBPETokenizer

    lines, trained = TEXTS * 9 + (ROOT / "LICENSE-MIT").read_text().splitlines(), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=trained, model_type="bpe", vocab_size=450, byte_fallback=True
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    every = range(pieces.vocab_size())
    kinds = [2 * pieces.is_unknown(n) + 3 * pieces.is_control(n) + 6 * pieces.is_byte(n) or 1 for n in every]
    tokens, scores = list(map(pieces.id_to_piece, every)), list(map(pieces.get_score, every))
    name = "sentence-piece.gguf"
    found = {name: tokenizer_file(OUT / name, "llama", tokens, token_types=kinds, token_scores=scores)}

    name, tokens = "phi3-pieces.gguf", [*tokens, "<|endoftext|>"]
    found[name] = tokenizer_file(
        OUT / name, "llama", tokens, "phi3", token_types=[*kinds, 3], token_scores=[*scores, 0.0]
    )

    # Gemma 4 has such pieces, with their merges listed.
    name, known = "gemma4-pieces.gguf", set(tokens)
    cuts = [(token[:at], token[at:]) for token in tokens for at in range(1, len(token))]
    merges = [f"{start} {end}" for start, end in cuts if start in known and end in known]
    found[name] = tokenizer_file(
        OUT / name, "gemma4", tokens, token_types=[*kinds, 3], token_merges=merges, add_bos_token=True
    )

    # Merges that cross every kind of boundary show where a pattern splits.
    bytewise = ByteLevelBPETokenizer()
    bytewise.pre_tokenizer.use_regex = False
    bytewise.train_from_iterator(TEXTS * 2, vocab_size=330, special_tokens=["<s>", "</s>"], show_progress=False)
    model = json.loads(bytewise.to_str())["model"]
    tokens, merges = sorted(model["vocab"], key=model["vocab"].get), [" ".join(pair) for pair in model["merges"]]
    kinds = [3, 3] + [1] * (len(tokens) - 2)
    for pre in ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o"]:
        name = f"bpe-{pre}.gguf"
        found[name] = tokenizer_file(
            OUT / name, "gpt2", tokens, token_types=kinds, token_merges=merges, tokenizer_pre=pre
        )
    (OUT / "ids.json").write_text(json.dumps(found) + "\n")


def main() -> None:
    OUT.mkdir(exist_ok=True)
    logits = {f"{name}.gguf": convert(name, OUT / f"{name}.gguf") for name in MODELS}
    (OUT / "logits.json").write_text(json.dumps({"tokens": TOKENS, "last": logits}) + "\n")
    convert("llama", OUT / "shard.gguf", split_max_tensors=20)
    blocks()
    tokenizers()
    writer = gguf.GGUFWriter(OUT / "control-vector.gguf", "controlvector")
    for layer in (2, 10):
        writer.add_tensor(f"direction.{layer}", np.arange(5, dtype=np.float32) * layer)
    finish(writer)


if __name__ == "__main__":
    main()
