"""Generation: batches, hooks that see one position a step, the cache, and chat."""

import numpy as np
import pytest
from conftest import PROMPT, RAGGED, TOKENS, same

import residuum

STREAM = "blocks.1.hook_resid_pre"
VECTOR = np.linspace(-8, 8, 48, dtype=np.float32)


def generate(model, prompts, **settings):
    return model.generate(prompts, 4, **{"stop_at_eos": False, "seed": 1, **settings})


@pytest.mark.parametrize("prompts", [TOKENS, RAGGED])
def test_a_batch_gives_what_each_prompt_would_alone(model, prompts):
    for index, (prompt, found) in enumerate(zip(prompts, generate(model, prompts), strict=True)):
        same(found, generate(model, prompt, seed=1 + index)[0])


def test_a_hook_sees_the_prompts_and_then_one_position(model):
    shapes = []
    with model.hooks([([STREAM, "blocks.1.attn.hook_pattern"], lambda x, hook: shapes.append(x.shape))]):
        generate(model, RAGGED)
    heads = model.cfg.n_heads
    assert shapes[::2] == [(2, 5, 48), (2, 1, 48), (2, 1, 48), (2, 1, 48)]
    assert shapes[1::2] == [(2, heads, 5, 5), (2, heads, 1, 6), (2, heads, 1, 7), (2, heads, 1, 8)]


@pytest.mark.parametrize("prompts", [TOKENS, RAGGED])
def test_what_a_hook_adds_to_the_last_position_stays(model, prompts):
    def steer(x, hook):
        x[:, -1] += VECTOR

    def steer_new_tokens(x, hook):
        return x + VECTOR if x.shape[1] == 1 else x

    for function, at in [(steer, "-1.."), (steer_new_tokens, "generated")]:
        _, expected = generate(model.under(residuum.add(STREAM, VECTOR, at=at)), prompts, return_cache=True)
        with model.hooks([(STREAM, function)]):
            _, found = generate(model, prompts, return_cache=True)
        for index in range(2):
            same(found["resid_post", -1][index], expected["resid_post", -1][index])


def test_the_cache_is_that_of_a_full_pass_under_hooks_at_every_site(checkpoint):
    model = residuum.Model.load(checkpoint)
    with model.hooks([(lambda name: True, lambda x, hook: x * np.float32(0.75))]):
        texts, cache = generate(model, RAGGED, return_cache=True, names_filter=lambda name: True)
        for index, tokens in enumerate(texts):
            _, full = model.run_with_cache(tokens, names_filter=lambda name: True)
            for name in full:
                same(cache[name][index], full[name][0])


def test_chat_makes_text_a_turn(model):
    messages = [{"role": "system", "content": "Dan"}, {"role": "user", "content": PROMPT}]
    same(generate(model, PROMPT, system="Dan", return_type="tokens"), generate(model, messages, return_type="tokens"))
    assert generate(model, PROMPT, chat=True) == generate(model, messages[1:])
    with pytest.raises(residuum.InputError, match="token ids"):
        generate(model, TOKENS, chat=True)
    with pytest.raises(residuum.InputError, match="return_cache"):
        generate(model, TOKENS, names_filter=STREAM)


def test_a_space_at_the_end_is_warned_of(model):
    with pytest.warns(UserWarning, match="ends in a space"):
        generate(model, PROMPT + " ")
