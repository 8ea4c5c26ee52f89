"""GPT-2 beside TransformerLens, and PyTorch's tensors as arguments."""

import numpy as np
import pytest
from conftest import same

import residuum

pytestmark = [pytest.mark.gpt2, pytest.mark.transformer_lens]

PROMPTS = [
    "When Mary and John went to the store, John gave a drink to",
    "When Anna and Mark went to the park, Anna gave a ball to",
]
KINDS = ["resid_pre", "q", "k", "v", "attn_scores", "pattern", "z", "attn_out", "resid_mid"]
KINDS += ["pre", "post", "mlp_out", "resid_post"]


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


@pytest.fixture(scope="module")
def lens(torch):
    from transformer_lens import TransformerBridge

    with torch.no_grad():
        yield TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")


def close(ours, theirs, name=""):
    """Both sides round in f32, so they may differ by a small share of the largest value."""
    theirs = theirs.detach().numpy()
    assert ours.shape == theirs.shape, name
    visible = np.isfinite(ours)
    assert (theirs[~visible] < -1e4).all(), name
    assert np.abs(ours[visible] - theirs[visible]).max() <= 1e-4 * np.abs(ours[visible]).max(), name


def test_tokens_and_sizes(gpt2, lens):
    same(gpt2.to_tokens(PROMPTS, prepend_bos=True), lens.to_tokens(PROMPTS))
    assert gpt2.to_str_tokens(PROMPTS[0], prepend_bos=True) == lens.to_str_tokens(PROMPTS[0])
    assert gpt2.to_single_token(" Mary") == lens.to_single_token(" Mary")
    for size in ("n_layers", "n_heads", "d_head", "d_model", "d_mlp", "d_vocab", "n_ctx"):
        assert getattr(gpt2.cfg, size) == getattr(lens.cfg, size)


def test_the_cache(gpt2, lens):
    tokens = lens.to_tokens(PROMPTS)
    (logits, cache), (their_logits, their_cache) = gpt2.run_with_cache(tokens), lens.run_with_cache(tokens)
    close(logits, their_logits)
    for name in ["hook_embed", *(residuum.get_act_name(kind, layer) for kind in KINDS for layer in range(12))]:
        close(cache[name], their_cache[name], name)
    assert gpt2(tokens, "loss") == pytest.approx(lens(tokens, return_type="loss").item(), abs=1e-4)


def test_the_same_hooks_give_the_same_logits(gpt2, lens):
    tokens = lens.to_tokens(PROMPTS)

    def ablate(z, hook):
        z[:, -1, 9] = 0
        return z

    hooks = [
        ("blocks.2.mlp.hook_post", lambda post, hook: post * 0.5),
        ("blocks.5.attn.hook_pattern", lambda pattern, hook: pattern * pattern),
        ("blocks.7.hook_resid_pre", lambda stream, hook: stream + stream[:, 1:2]),
        ("blocks.9.attn.hook_z", ablate),
    ]
    hooked = gpt2.run_with_hooks(tokens, fwd_hooks=hooks)
    close(hooked, lens.run_with_hooks(tokens, fwd_hooks=hooks))
    assert np.abs(hooked - gpt2(tokens)).max() > 1


def test_the_weights(gpt2, lens):
    for name in ("W_E", "W_U", "W_Q", "W_K", "W_V", "W_O", "W_in", "W_out", "b_Q", "b_O", "b_in", "b_out"):
        same(getattr(gpt2, name), getattr(lens, name).detach())


def test_tensors_are_taken_as_arrays(gpt2, torch):
    vector = torch.linspace(-2, 2, 2 * 768, dtype=torch.bfloat16, requires_grad=True)[::2]
    as_array = vector.detach().float().numpy()
    site = "blocks.6.hook_resid_pre"
    expected = gpt2.under(residuum.add(site, as_array))(PROMPTS)
    same(gpt2.under(residuum.add(site, vector))(PROMPTS), expected)
    same(gpt2.run_with_hooks(PROMPTS, [(site, lambda stream, hook: torch.from_numpy(stream) + vector)]), expected)


@pytest.fixture(scope="module")
def folded(torch):
    """Both models in compatibility mode."""
    from transformer_lens import TransformerBridge

    ours = residuum.Model.load("openai-community/gpt2", default_prepend_bos=True)
    theirs = TransformerBridge.boot_transformers("openai-community/gpt2", device="cpu")
    for model in (ours, theirs):
        model.enable_compatibility_mode(disable_warnings=True)
    return ours, theirs


def test_the_first_exercises(folded, torch):
    tokens = folded[1].to_tokens(PROMPTS)

    def exercises(model):
        logits, cache = model.run_with_cache(tokens)
        stack = cache.decompose_resid(layer=-1, pos_slice=-1)
        yield from (logits, cache["z", 3], cache["v", 3], cache["resid_post", 5], cache["ln_final.hook_scale"])
        yield from (cache["scale", 4, "ln2"], cache["ln_final.hook_normalized"], cache["normalized", 2, "ln1"])
        yield from (stack, cache.apply_ln_to_stack(stack, layer=-1, pos_slice=-1))
        yield from cache.accumulated_resid(incl_mid=True, apply_ln=True, pos_slice=-1, return_labels=True)
        yield from cache.accumulated_resid(3, mlp_input=True, apply_ln=True, return_labels=True)
        yield from cache.decompose_resid(4, mlp_input=True, apply_ln=True, pos_slice=(2, 5), return_labels=True)
        yield from cache.stack_head_results(10, incl_remainder=True, pos_slice=-1, apply_ln=True, return_labels=True)
        yield from (model.tokens_to_residual_directions(" Mary"), model.tokens_to_residual_directions(tokens[:, :2]))
        yield from (model.W_E, model.W_pos, model.W_Q, model.W_O, model.W_in, model.b_Q, model.b_O, model.b_U)
        yield from (model.OV[9, 6].AB, model.QK[5, 5].S, model.OV[9].norm(), model.OV[9, 6].eigenvalues.real.sum())
        yield (model.W_E[:50] @ model.OV[1, 4] @ model.W_U[:, :50]).AB
        yield from (model(tokens, stop_at_layer=3), model.run_with_cache(tokens, pos_slice=-1)[1]["pattern", 2])

    with torch.no_grad():
        for index, (ours, theirs) in enumerate(zip(*map(exercises, folded), strict=True)):
            if isinstance(ours, list):
                assert ours == theirs
            else:
                close(np.asarray(ours), theirs, index)


def test_backward_hooks(folded, torch):
    def gradients(model):
        seen = {}

        def keep(gradient, hook):
            seen[len(seen)] = gradient

        hooks = [(name, keep) for name in ("blocks.2.attn.hook_z", "blocks.7.hook_resid_pre")]
        with torch.enable_grad(), model.hooks(bwd_hooks=hooks):
            model(folded[1].to_tokens(PROMPTS), return_type="loss").backward()
        return seen

    ours, theirs = map(gradients, folded)
    assert len(ours) == len(theirs) == 2
    for index in ours:
        close(ours[index], theirs[index], index)


def test_test_prompt(gpt2, capsys):
    residuum.test_prompt(PROMPTS[0], "Mary", gpt2, prepend_bos=True)
    assert "[(' Mary', 0)]" in capsys.readouterr().out


def test_the_jacobian_lens(gpt2, lens, torch, tmp_path):
    from safetensors.numpy import load_file
    from transformer_lens.tools.analysis import JacobianLens

    with torch.enable_grad():
        theirs = JacobianLens.fit(
            lens, PROMPTS[:1], corpus="one", source_layers=[9, 10], dim_batch=64, skip_first_positions=4
        )
    ours = gpt2.jacobian(PROMPTS[:1], tmp_path / "ours", layers=[9, 10], skip=4, prepend_bos=True)
    close(load_file(tmp_path / "ours")["J.9"], theirs.jacobians[9])
    theirs.save(str(tmp_path / "theirs.pt"), dtype=torch.float32)
    expected = theirs.readout(lens, PROMPTS[1], top_k=5)
    for jacobian in (ours, tmp_path / "theirs.pt"):
        found = gpt2.lens(PROMPTS[1], jacobian=jacobian, prepend_bos=True)
        same(found.jacobian_layers, [9, 10, 11])
        close(found.logits, torch.stack([expected.lens_topk_values[layer] for layer in (9, 10, 11)]))
