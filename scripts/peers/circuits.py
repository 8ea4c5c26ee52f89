"""EAP-IG, judged by MIB's own code, on GPT-2. Both must be importable, beside TransformerLens 2."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from eap.attribute import attribute
from eap.graph import Graph
from MIB_circuit_track.evaluation import evaluate_area_under_curve
from transformer_lens import HookedTransformer

from . import Result

BATCH = 10


def benchmark(task: str, held_out: list[int], scores: str | None) -> Result:
    """Scores the edges on the other prompts, unless a file has `scores`, and judges them on those that are held out."""
    model = HookedTransformer.from_pretrained("gpt2", device="cpu").requires_grad_(False)
    model.cfg.use_split_qkv_input = model.cfg.use_attn_result = model.cfg.use_hook_mlp_in = True
    pairs = [json.loads(line) for line in Path(task).read_text().splitlines()]

    def batches(is_held_out: bool) -> list[Any]:
        own = [pair for index, pair in enumerate(pairs) if (index in held_out) == is_held_out]
        return [
            (
                *([pair[key] for pair in some] for key in ("clean", "corrupt")),
                torch.tensor([[model.to_single_token(pair[key]) for key in ("answer", "foil")] for pair in some]),
            )
            for some in (own[start : start + BATCH] for start in range(0, len(own), BATCH))
        ]

    def logit_diff(logits: torch.Tensor, _: object, lengths: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        both = logits[torch.arange(len(logits)), lengths - 1].gather(-1, labels)
        return both[:, 0] - both[:, 1]

    graph, start = Graph.from_json(scores) if scores else Graph.from_model(model), time.perf_counter()
    if not scores:
        attribute(model, graph, batches(False), lambda *all: -logit_diff(*all).mean(), "EAP-IG-inputs", ig_steps=5)
    signed, by_size = (
        evaluate_area_under_curve(model, graph, batches(True), logit_diff, quiet=True, absolute=absolute)
        for absolute in (False, True)
    )
    return {
        "seconds": time.perf_counter() - start,
        "cpr": signed[1],
        "cmd": by_size[2],
        "curves": [by_size[4], signed[4]],
    }
