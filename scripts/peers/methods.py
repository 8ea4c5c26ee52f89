"""Editing in PyTorch, probes in scikit-learn, and autoencoders in SAELens, all on GPT-2."""

import json
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from . import GPT2, Result


def load(name: str = GPT2) -> tuple[Any, Any]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval().requires_grad_(False)
    return model, AutoTokenizer.from_pretrained(name)


def scores(model: Any, tokenizer: Any, records: list[Any]) -> dict[str, float]:
    """CounterFact's three shares, by the probability of each whole target."""

    def log_prob(prompt: str, target: str) -> float:
        start, end = tokenizer.encode(prompt), tokenizer.encode(" " + target, add_special_tokens=False)
        logits = model(torch.tensor([start + end[:-1]]), logits_to_keep=len(end)).logits[0]
        return float(logits.log_softmax(-1)[range(len(end)), end].sum())

    wins: dict[str, list[bool]] = {"efficacy": [], "paraphrase": [], "neighborhood": []}
    for record in records:
        fact = record["requested_rewrite"]
        groups = [
            [fact["prompt"].format(fact["subject"])],
            record["paraphrase_prompts"],
            record["neighborhood_prompts"],
        ]
        for name, prompts in zip(wins, groups, strict=True):
            gaps = [log_prob(p, fact["target_new"]["str"]) - log_prob(p, fact["target_true"]["str"]) for p in prompts]
            wins[name] += [gap < 0 if name == "neighborhood" else gap > 0 for gap in gaps]
    return {name: sum(own) / len(own) for name, own in wins.items()}


def score(folder: str, facts: str) -> Result:
    """What transformers finds in a model that residuum saved."""
    return scores(*load(folder), json.loads(Path(facts).read_text()))


def edit(facts: str, corpus: str) -> Result:
    """Optimises each fact's value with autograd, on six prompts, and solves for all of them at layer 2."""
    (model, tokenizer), records = load(), json.loads(Path(facts).read_text())
    projection = model.transformer.h[2].mlp.c_proj
    seen: dict[str, Tensor] = {}
    tokenizer.pad_token = tokenizer.eos_token
    watch = projection.register_forward_hook(lambda _, inputs, output: seen.update(keys=inputs[0]))
    moment, text = torch.zeros(3072, 3072), tokenizer.encode(Path(corpus).read_text()[:100_000])[: 16 * 1024]
    for batch in torch.tensor(text).view(-1, 8, 128):
        model.transformer(batch)
        moment += seen["keys"].flatten(0, 1).T @ seen["keys"].flatten(0, 1) / len(text)
    prefixes = ["", "The first thing you notice is that it is. ", "Therefore, we must be careful not to be. "]
    prefixes += ["Because of the way that the game is played. ", "I am not sure if this is a good. ", "You can. "]

    start, keys, shifts = time.perf_counter(), [], []
    for fact in (record["requested_rewrite"] for record in records):
        target = tokenizer.encode(" " + fact["target_new"]["str"])
        prompts = [tokenizer.encode(prefix + fact["prompt"].format(fact["subject"])) for prefix in prefixes]
        lead = fact["prompt"].split("{}")[0] + fact["subject"]
        subjects = torch.tensor([len(tokenizer.encode(prefix + lead)) - 1 for prefix in prefixes])
        ids = tokenizer.pad({"input_ids": [own + target[:-1] for own in prompts]}, return_tensors="pt").input_ids
        rows = torch.arange(len(prompts))
        ends = torch.tensor([len(own) - 1 for own in prompts])[:, None] + torch.arange(len(target))
        stream = model.transformer(ids, output_hidden_states=True).hidden_states[3][rows, subjects][1:]
        keys.append(seen["keys"][rows, subjects][1:].mean(0))
        shift, size = torch.zeros(768, requires_grad=True), float(stream.norm(dim=-1).mean())
        place = functional.one_hot(subjects, ids.shape[1])[..., None]
        hook = projection.register_forward_hook(lambda _, __, output, place=place, shift=shift: output + place * shift)
        optimiser = torch.optim.Adam([shift], lr=0.2 * size / 768**0.5)
        for _ in range(25):
            logits = model.lm_head(model.transformer(ids).last_hidden_state[rows[:, None], ends])
            loss = functional.cross_entropy(logits.flatten(0, 1), torch.tensor(target * len(rows))) * len(target)
            if loss < 0.05:
                break
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            shift.data /= max(1.0, float(shift.data.norm()) / (0.6 * size))
        hook.remove()
        shifts.append(shift.detach())
    k = torch.stack(keys)
    projection.weight += torch.linalg.solve(1000 * moment + k.T @ k, k.T @ torch.stack(shifts))
    seconds = time.perf_counter() - start
    watch.remove()
    return {"seconds": seconds, "after": scores(model, tokenizer, records)}


def probe(train: str, test: str) -> Result:
    """Part of speech at every depth, with scikit-learn's defaults on scaled features, and no control task."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model, tokenizer = load()
    model.transformer.ln_f = torch.nn.Identity()

    def features(path: str) -> tuple[Tensor, list[str]]:
        sentences, rows, labels = [], [], []
        for block in Path(path).read_text().strip().split("\n\n"):
            words = [line.split("\t") for line in block.splitlines() if line.split("\t")[0].isdigit()]
            pieces = tokenizer([" " * (index > 0) + word[1] for index, word in enumerate(words)]).input_ids
            ends = torch.tensor([len(piece) for piece in pieces]).cumsum(0)
            sentences.append((torch.tensor(sum(pieces, [tokenizer.bos_token_id])), ends, [word[3] for word in words]))
        sentences.sort(key=lambda sentence: len(sentence[0]))
        for batch in (sentences[first : first + 32] for first in range(0, len(sentences), 32)):
            ids = torch.nn.utils.rnn.pad_sequence([sentence[0] for sentence in batch], batch_first=True)
            states = torch.stack(model.transformer(ids, output_hidden_states=True).hidden_states)
            rows += [states[:, index, sentence[1]] for index, sentence in enumerate(batch)]
            labels += [label for sentence in batch for label in sentence[2]]
        return torch.cat(rows, dim=1), labels

    start = time.perf_counter()
    (x, y), (held, truth) = features(train), features(test)
    fits = (make_pipeline(StandardScaler(), LogisticRegression(C=0.01)).fit(layer.numpy(), y) for layer in x)
    accuracy = [fit.score(layer.numpy(), truth) for fit, layer in zip(fits, held, strict=True)]
    return {"accuracy": accuracy, "seconds": time.perf_counter() - start}


def sae_train(rows: str, site: str, steps: int) -> Result:
    """SAELens's TopK training steps, on activations that are in memory already."""
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
    from sae_lens.saes.sae import TrainStepInput
    from safetensors.torch import load_file

    x = load_file(rows)[site]
    sae = TopKTrainingSAE(TopKTrainingSAEConfig(d_in=768, d_sae=6144, k=32))
    optimiser, start = torch.optim.Adam(sae.parameters(), lr=1e-3), time.perf_counter()
    for step in range(steps):
        batch = TrainStepInput(x[torch.randint(len(x), (1024,))], {}, None, step, False)
        optimiser.zero_grad()
        sae.training_forward_pass(batch).loss.backward()
        optimiser.step()
    return {"seconds": time.perf_counter() - start}


def sae_encode(folder: str, rows: str, site: str) -> Result:
    """Eight of the rows, and what SAELens makes of them with an autoencoder that residuum saved."""
    from sae_lens import SAE
    from safetensors.torch import load_file

    sae, x = SAE.load_from_disk(folder), load_file(rows)[site][1:9]
    features = sae.encode(x)
    return {"input": x.tolist(), "features": features.tolist(), "reconstruction": sae.decode(features).tolist()}
