"""A quick look at how a model ranks an answer."""

import numpy as np

from . import _native
from ._model import Model


def test_prompt(
    prompt: str,
    answer: str | list[str],
    model: Model,
    prepend_space_to_answer: bool = True,
    print_details: bool = True,
    prepend_bos: bool | None = None,
    top_k: int = 10,
) -> None:
    """Print the rank from 0, the logit and the probability of each token of an answer, beside the likeliest tokens."""
    tokens = model.to_tokens(prompt, prepend_bos)[0].tolist()
    for text in [answer] if isinstance(answer, str) else answer:
        text = f" {text}" if prepend_space_to_answer and not text.startswith(" ") else text
        wanted = _native.encode_continuation(model._handle, text)
        if print_details:
            print("Prompt:", model.to_str_tokens(tokens, False), "\nAnswer:", model.to_str_tokens(wanted, False))
        ranks = []
        for token, logits in zip(wanted, model(tokens + wanted, prepend_bos=False)[0, len(tokens) - 1 :], strict=False):
            ranks.append((model.to_single_str_token(token), int((logits > logits[token]).sum())))
            probabilities = np.exp(logits - np.logaddexp.reduce(logits, dtype=np.float64))
            rows = [("answer", ranks[-1][1], token)]
            rows += [("", rank, int(own)) for rank, own in enumerate(np.argsort(-logits, kind="stable")[:top_k])]
            for label, rank, own in rows if print_details else []:
                figures = f"rank {rank:<6} logit {logits[own]:7.2f}  probability {probabilities[own]:7.2%}"
                print(f"{label:<7}{figures}  {model.to_single_str_token(own)!r}")
        print("Ranks of the answer's tokens:", ranks)


# Otherwise pytest would run it in any test module that imports it.
vars(test_prompt)["__test__"] = False
