"""circuit-tracer's graph of GPT-2. It pins an older transformers, so it needs an environment of its own."""

import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from circuit_tracer import ReplacementModel, attribute
from circuit_tracer.graph import compute_graph_scores, prune_graph
from circuit_tracer.transcoder.single_layer_transcoder import load_transcoder_set
from safetensors.torch import save_file
from transformer_lens import loading_from_pretrained
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import GPT2, Result

HOOKS = {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "mlp.hook_out"}


def write_stand_ins(folder: str) -> Result:
    """Transcoders that need no training: the model's own neurons behind a threshold of 1."""
    config = {"model_kind": "transcoder_set"} | HOOKS
    Path(folder, "config.yaml").write_text("".join(f"{key}: {value}\n" for key, value in config.items()))
    for layer, block in enumerate(AutoModelForCausalLM.from_pretrained(GPT2).transformer.h):
        weights = block.mlp.state_dict()
        tensors = {
            "W_enc": weights["c_fc.weight"].T.contiguous(),
            "b_enc": weights["c_fc.bias"],
            "W_dec": weights["c_proj.weight"],
            "b_dec": weights["c_proj.bias"],
            "activation_function.threshold": torch.ones_like(weights["c_fc.bias"]),
        }
        save_file(tensors, Path(folder, f"layer_{layer}.safetensors"))
    return {}


def load(folder: Path) -> Any:
    plain = AutoModelForCausalLM.from_pretrained(GPT2)
    files = {layer: str(folder / f"layer_{layer}.safetensors") for layer in range(plain.config.n_layer)}
    options = {"device": torch.device("cpu"), "dtype": torch.float32, "lazy_encoder": False, "lazy_decoder": False}
    transcoders = load_transcoder_set(files, folder.name, **HOOKS, **options)
    # TransformerLens would ask the hub for the config again, under the model's short name.
    loading_from_pretrained.AutoConfig = SimpleNamespace(from_pretrained=lambda *_, **__: plain.config)
    return ReplacementModel.from_pretrained_and_transcoders(
        "gpt2", transcoders, hf_model=plain, tokenizer=AutoTokenizer.from_pretrained(GPT2), device="cpu"
    )


def node_names(graph: Any) -> list[str]:
    """The rows of the adjacency matrix, as residuum names them."""
    tokens = graph.input_tokens.tolist()
    layers = graph.cfg.n_layers
    features = graph.active_features[graph.selected_features].tolist()
    return [
        *(f"{layer}_{index}_{position}" for layer, position, index in features),
        *(f"error_{layer}_{position}" for layer in range(layers) for position in range(len(tokens))),
        *(f"E_{token}_{position}" for position, token in enumerate(tokens)),
        *(f"{layers + 1}_{token}_{len(tokens) - 1}" for token in graph.logit_token_ids.tolist()),
    ]


def graph(transcoders: str, prompt: str) -> Result:
    """The pruned graph, under the keys of residuum's JSON."""
    model = load(Path(transcoders))
    start = time.perf_counter()
    whole = attribute(prompt, model, batch_size=256)
    kept = prune_graph(whole)
    seconds = time.perf_counter() - start

    names = node_names(whole)
    links = zip(kept.edge_mask.nonzero().tolist(), whole.adjacency_matrix[kept.edge_mask].tolist(), strict=True)
    replacement, completeness = compute_graph_scores(whole)
    return {
        "seconds": seconds,
        "replacement": replacement,
        "completeness": completeness,
        "nodes": [{"node_id": name} for name, is_kept in zip(names, kept.node_mask, strict=True) if is_kept],
        "links": [{"source": names[source], "target": names[target], "weight": w} for (target, source), w in links],
    }
