"""The Python package and TransformerLens, given the same code. `library` names one of the two."""

import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from . import GPT2, STARTED, Result, typical


def load(library: str) -> Any:
    if library == "residuum":
        import residuum

        residuum.set_progress(False)
        return residuum.Model.load(GPT2)
    import torch
    from transformer_lens import TransformerBridge

    torch.set_grad_enabled(False)
    return TransformerBridge.boot_transformers(GPT2, device="cpu")


def first_logits(library: str, prompt: str) -> Result:
    load(library)(prompt)
    return {"seconds": time.perf_counter() - STARTED}


def sweep(task: str, fast: bool) -> Result:
    model = load("residuum")
    start = time.perf_counter()
    model.sweep(task, fast=fast)
    return {"seconds": time.perf_counter() - start}


def run_with_cache(library: str, prompts: int, length: int) -> Result:
    model = load(library)
    ids = np.random.default_rng(0).integers(1000, 20000, (prompts, length))
    tokens = ids if library == "residuum" else sys.modules["torch"].from_numpy(ids)
    return typical(lambda: model.run_with_cache(tokens))


def zero_head(z: Any, hook: object, head: int) -> Any:
    z[:, :, head] = 0
    return z


def run_with_hooks(library: str, task: str, columns: list[str]) -> Result:
    """Ablates one head of each layer in turn, and takes the task's columns of prompts in turn."""
    model, pairs = load(library), [json.loads(line) for line in Path(task).read_text().splitlines()]
    batches = [model.to_tokens([pair[column] for pair in pairs], prepend_bos=False) for column in columns]

    def ablate_each_layer() -> list[float]:
        figures = []
        for layer in range(model.cfg.n_layers):
            hooks = [(f"blocks.{layer}.attn.hook_z", functools.partial(zero_head, head=layer))]
            logits = model.run_with_hooks(batches[layer % len(batches)], fwd_hooks=hooks)
            figures.append(float(logits[:, -1, 0].mean()))
        return figures

    return typical(ablate_each_layer) | {"metric": ablate_each_layer()}
