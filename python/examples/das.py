"""Distributed alignment search (Geiger et al. 2024): learn a subspace in which GPT-2 holds whom a gift goes to.

Giving the last token the corrupt prompt's part of that subspace should make the model name the other person.
"""

import numpy as np
from numpy.typing import NDArray

import residuum

SITE, RANK, STEPS = ("resid_pre", 9), 2, 15
TRAIN, TEST = "@ioi-flip:16:0", "@ioi-flip:32:1"
model = residuum.Model.load("openai-community/gpt2")


def loss(logits: NDArray[np.float32], example: residuum.Example) -> tuple[float, NDArray[np.float32]]:
    """The cross-entropy of the foil, which is the corrupt prompt's answer, and its gradient."""
    log_probabilities = logits - np.logaddexp.reduce(logits)
    gradient = np.exp(log_probabilities)
    gradient[example.foil] -= 1
    return -log_probabilities[example.foil], gradient


def interchanged(basis: NDArray[np.float64]) -> residuum.Model:
    return model.under(residuum.interchange(SITE, subspace=basis, at=-1))


def flipped(basis: NDArray[np.float64]) -> float:
    """The share of unseen prompts on which the other person now leads."""
    return 1 - interchanged(basis).evaluate(TEST, metric="accuracy").metric


def last_rows(batch: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    return np.stack([prompt[-1] for prompt in batch])


pairs = model.task("ioi-flip", count=16, seed=0).pairs
clean, corrupt = (last_rows(model.trace([pair[key] for pair in pairs])[SITE]) for key in ("clean", "corrupt"))
basis = np.linalg.qr(np.random.default_rng(0).normal(size=(model.cfg.d_model, RANK)))[0].T
before = flipped(basis)
for step in range(STEPS):
    found = interchanged(basis).gradients(TRAIN, SITE, metric=loss)
    # The site becomes `clean + (corrupt - clean) @ basis.T @ basis`, and `found` has the gradient of that.
    outer = last_rows(found[SITE]).T @ (corrupt - clean)
    gradient = basis @ (outer + outer.T)
    gradient -= gradient @ basis.T @ basis
    basis = np.linalg.qr((basis - 0.5 * (1 - step / STEPS) * gradient / np.linalg.norm(gradient)).T)[0].T
    print(f"step {step}: loss {found.metric.mean():.3f}")
after = flipped(basis)
print(f"The answer flips on {before:.0%} of unseen prompts with a random subspace, and {after:.0%} with this one.")
