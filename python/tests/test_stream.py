"""The stream as a sum, folded weights, backward hooks and learned changes, on tiny models."""

import pickle
import runpy
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import PROMPT, ROOT, TASK, TOKENS, same

import residuum


def near(found, expected, share=2e-4):
    assert np.shape(found) == np.shape(expected)
    assert np.abs(found - expected).max() <= share * np.abs(expected).max()


def centred(logits):
    return logits - logits.mean(-1, keepdims=True)


def test_the_terms_add_up_and_folding_keeps_the_probabilities(checkpoint):
    model = residuum.Model.load(checkpoint)
    before = model(TOKENS)
    model.enable_compatibility_mode()
    logits, cache = model.run_with_cache(TOKENS)
    near(centred(logits), centred(before))
    if not model.cfg.n_layers:
        return
    final = cache["ln_final.hook_in"]
    near(cache.decompose_resid().sum(0), final)
    same(cache.accumulated_resid(pos_slice=-1)[-1], final[:, -1])
    heads, attention = cache.stack_head_results(), cache.decompose_resid(mode="attn", incl_embeds=False)
    if not any(block.attn.b_O.any() for block in model.blocks):
        near(heads.sum(0), attention.sum(0))
    # Capped logits are no linear function of the stream, and are the only ones that are not centred.
    if np.abs(logits.mean(-1)).max() < 1e-4:
        near(cache.decompose_resid(apply_ln=True).sum(0) @ model.W_U + model.b_U, logits)


def test_a_scale_is_read_from_any_cache_that_has_its_input(model):
    cache = model.run_with_cache(TOKENS)[1]
    near(centred(cache["resid_mid", 1]) / cache["scale", 1, "ln2"], cache["normalized", 1, "ln2"])
    for wanted in ["ln_final.hook_scale", lambda name: name.endswith("hook_scale")]:
        same(model.run_with_cache(TOKENS, names_filter=wanted)[1]["scale"], cache["scale"])
    with pytest.raises(residuum.InputError, match="only be read"):
        model.run_with_hooks(TOKENS, [("ln_final.hook_scale", print)])


def test_stopping_early_and_keeping_some_positions(model):
    cache = model.run_with_cache(TOKENS)[1]
    stream, early = model.run_with_cache(TOKENS, stop_at_layer=-1, pos_slice=-1)
    same(stream, cache["resid_pre", 1])
    same(early["pattern", 0], cache["pattern", 0][:, :, -1:])
    same(early["z", 0], cache["z", 0][:, -1:])
    assert ("z", 1) not in early


def test_a_backward_hook_sees_the_gradient_and_may_change_it(model):
    seen, sites = {}, ["blocks.0.hook_resid_mid", "blocks.1.hook_resid_pre"]

    def keep(gradient, hook):
        seen[hook.name] = gradient

    model.run_with_hooks(TOKENS[0], bwd_hooks=[(sites, keep)], return_type="loss").backward()
    expected = model.gradients([TOKENS[0]], sites, metric="loss")
    near(seen[sites[0]], expected[sites[0]])
    with model.hooks(bwd_hooks=[(sites[0], keep), (sites[1], lambda gradient, hook: 3 * gradient)]):
        model(TOKENS[0], "loss").backward()
    near(seen[sites[0]], 3 * expected[sites[0]])
    with pytest.raises(residuum.InputError, match="under"):
        model.run_with_hooks(TOKENS, [(sites[0], lambda values, hook: 2 * values)], [(sites[0], keep)])


def test_a_name_of_transformer_lens_gives_ours(model):
    for owner, name, ours in [
        (model, "hook_dict", "hook_names"),
        (model.run_with_cache(TOKENS)[1], "logit_attrs", "attribute"),
        (residuum, "HookedTransformer", "Model.load"),
    ]:
        with pytest.raises(AttributeError, match=ours):
            getattr(owner, name)
    with pytest.raises(TypeError, match="enable_compatibility_mode"):
        residuum.Model.from_pretrained("gpt2", fold_ln=True)


def test_each_prompt_takes_its_own_vector(model):
    vectors, site = np.random.default_rng(0).normal(size=(2, model.cfg.d_model)), ("resid_pre", 1)
    change = residuum.add(site, vectors, per_prompt=True)
    alone = [model.under(residuum.add(site, vector)) for vector in vectors]
    expected = np.concatenate([own(tokens) for own, tokens in zip(alone, TOKENS, strict=True)])
    same(model.under(change)(TOKENS), expected)
    same(model.trace(TOKENS).resume(change), expected)
    same(
        model.under(change).generate(TOKENS, 3, False, do_sample=False)[1],
        alone[1].generate(TOKENS[1], 3, False, do_sample=False)[0],
    )
    assert model.under(change).evaluate(TASK[:2]).per_prompt[1] == alone[1].evaluate(TASK[1:2]).metric
    with pytest.raises(residuum.InputError, match="each of 2 prompts"):
        model.under(change).evaluate(TASK)
    with pytest.raises(residuum.InputError, match="each of 2 prompts"):
        model.under(change)(TOKENS[1])


def test_a_patch_comes_from_a_longer_prompt(model):
    site, (trace, other) = ("resid_pre", 1), (model.trace([5, 6, 7, 8]), model.trace([5, 9, 10, 7, 8]))
    expected = np.array(trace[site])
    expected[:, 2:] = other[site][:, 3:]
    with pytest.warns(match="leaves out"):
        same(trace.resume_with_cache(residuum.patch(site, other))[1][site], expected)
    expected[:, :, 2:] = trace[site][:, :, 2:]
    plane = residuum.patch(site, other, at=[-2, -1], subspace=np.eye(2, model.cfg.d_model))
    near(trace.resume_with_cache(plane)[1][site], expected)


def test_a_metric_of_ones_own_has_gradients_under_an_interchange(model):
    def logit_diff(logits, example):
        gradient = np.zeros_like(logits)
        gradient[[example.answer, example.foil]] = 1, -1
        return logits @ gradient, gradient

    changed = model.under(residuum.interchange(("resid_pre", 1), subspace=model.W_E[:3], at=-1))
    own, built_in = (changed.gradients(TASK, "resid_pre", metric=metric) for metric in (logit_diff, "logit-diff"))
    near(own.metric, changed.evaluate(TASK).per_prompt)
    assert not np.allclose(own.metric, model.evaluate(TASK).per_prompt)
    for found, expected in zip(own["resid_pre", 0], built_in["resid_pre", 0], strict=True):
        near(found, expected)


@pytest.mark.filterwarnings("ignore:prompts, line 1")
def test_a_direction_over_replies(model):
    chats = [
        [{"role": "user", "content": "When Dan"}, {"role": "assistant", "content": name}] for name in ("Mary", "Mark")
    ]
    found = model.direction([{"clean": chats[0]}], [{"clean": chats[1]}], at="reply")
    assert not found.warnings
    rows = []
    for chat in chats:
        texts, start = model.to_str_tokens(chat), len("When Dan. ")
        ends = np.cumsum([len(text) for text in texts])
        own = (ends > start) & (ends - [len(text) for text in texts] < start + 4)
        rows.append(model.trace(chat)["resid_pre", 1][0, own].mean(0))
    near(found.direction[1], rows[0] - rows[1])


def test_a_pickled_result_keeps_its_figures_and_pictures(model, tmp_path):
    results = [model.sweep(TASK), model.attention(PROMPT + " <a&b>"), model.discover(TASK, max_heads=3, judge=True)]
    for result in [*results, residuum.heat_map(np.eye(90))]:
        copy = pickle.loads(pickle.dumps(result))
        assert (copy.to_dict(), repr(copy), dir(copy)) == (result.to_dict(), repr(result), dir(result))
        result.save_svg(tmp_path / "a.svg")
        copy.save_svg(tmp_path / "b.svg")
        assert (tmp_path / "a.svg").read_bytes() == (tmp_path / "b.svg").read_bytes()
        assert ElementTree.parse(tmp_path / "a.svg").findall(".//{http://www.w3.org/2000/svg}text")
    same(pickle.loads(pickle.dumps(results[0])).effect, results[0].effect)


@pytest.mark.gpt2
def test_the_example_learns_a_subspace():
    path = ROOT / "python/examples/das.py"
    learned = runpy.run_path(str(path))
    assert len(path.read_text().splitlines()) < 60
    assert learned["before"] < 0.2 and learned["after"] > 0.8
