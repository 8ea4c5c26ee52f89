"""Hooks, changes, and traces that resume under them."""

import functools

import numpy as np
import pytest
from conftest import PROMPT, RAGGED, TOKENS, same

import residuum

Z = "blocks.1.attn.hook_z"


def zero_head(z, hook, head=2):
    z[:, :, head] = 0


def test_a_hook_that_changes_nothing_changes_no_bit(checkpoint):
    model = residuum.Model.load(checkpoint)
    logits, cache = model.run_with_cache(TOKENS, names_filter=lambda name: True)
    seen = {}
    hooked = model.run_with_hooks(TOKENS, [(lambda name: True, lambda x, hook: seen.update({hook.name: x.copy()}))])
    same(hooked, logits)
    assert list(seen) == model.hook_names
    for name, values in seen.items():
        same(values, cache[name])


def test_a_hook_at_any_site_is_that_change(checkpoint):
    model = residuum.Model.load(checkpoint)
    for name in model.hook_names:
        if "scores" not in name:
            hooked = model.run_with_hooks(TOKENS, [(name, lambda x, hook: x * 0.5)])
            same(hooked, model.under(residuum.scale(name, 0.5))(TOKENS))


def test_a_hook_gives_the_commands_logits(model, command):
    expected = command("logits", "--prompt", PROMPT, "--all", "--do", "zero head 1.2")["logits"]
    # From the second time on, the run resumes from a trace.
    for _ in range(3):
        same(model.run_with_hooks(PROMPT, [(Z, zero_head)]), [expected])
    assert not np.array_equal(model(PROMPT), [expected])


def test_a_hook_may_take_its_point_under_any_name(model):
    expected = model.under(residuum.zero(Z, head=1))(TOKENS)
    same(model.run_with_hooks(TOKENS, [(Z, functools.partial(zero_head, head=1))]), expected)
    same(model.run_with_hooks(TOKENS, [(("z", 1), lambda z, point: zero_head(z, point, point.layer()))]), expected)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.float64),
        lambda x: x.astype(np.float16),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        lambda x: x[..., ::-1].copy()[..., ::-1],
        lambda x: np.repeat(x, 2, -1)[..., ::2],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: x.tolist(),
    ],
)
def test_arrays_of_any_float_type_or_stride_are_taken(model, convert):
    values = np.random.default_rng(0).integers(-4, 4, (2, 5, 4, 12)).astype(np.float32)
    expected = model.run_with_hooks(TOKENS, [(Z, lambda z, hook: values)])
    same(model.run_with_hooks(TOKENS, [(Z, lambda z, hook: convert(values))]), expected)
    same(model.trace(TOKENS).resume(residuum.patch(Z, convert(values))), expected)


def test_prompts_of_different_lengths_come_to_a_hook_as_one_padded_batch(model):
    seen = []
    logits = model.run_with_hooks(RAGGED, [(Z, zero_head), (Z, lambda z, hook: seen.append((hook.lengths, z.shape)))])
    assert seen == [([5, 2], (2, 5, 4, 12))]
    same(logits[1], model.run_with_hooks(RAGGED[1], [(Z, zero_head)])[0])

    def copy_first(z, hook):
        z[1] = z[0]

    expected = model.run_with_hooks([RAGGED[0][:2], RAGGED[1]], [(Z, copy_first)])
    same(model.run_with_hooks(RAGGED, [(Z, copy_first)])[1], expected[1])


def test_padding_changes_no_bit_of_a_real_position(model):
    changed = model.under("scale mlp 0 by=2 at=-1")
    source = changed.run_with_cache([prompt[::-1] for prompt in RAGGED])[1]
    patch = residuum.patch(("pattern", 0), source, at=-1)
    idle = [(Z, lambda z, hook: None)]
    trace = changed.trace(RAGGED)
    for kind in ("last", "loss"):
        same(changed.run_with_hooks(RAGGED, idle, return_type=kind), changed(RAGGED, return_type=kind))
    (_, plain), (_, padded) = (trace.resume_with_cache(patch, fwd_hooks=hooks) for hooks in ([], idle))
    for name in plain:
        for prompt in range(2):
            same(padded[name][prompt], plain[name][prompt])


def test_a_hook_ends_with_its_block_in_models_that_were_made_there(model):
    with model.hooks([(Z, zero_head)]):
        made = model.under("zero mlp 0")
        same(made(TOKENS), model.reset_hooks() or model.under("zero mlp 0", "zero head 1.2")(TOKENS))
    same(made(TOKENS), model.under("zero mlp 0")(TOKENS))


def test_a_change_that_reaches_nothing_is_refused(model):
    for at in ("generated", "20.."):
        changed = model.under(residuum.zero(Z, at=at))
        for call in (changed, changed.run_with_cache, changed.trace):
            with pytest.raises(residuum.InputError, match="holds no position"):
                call(TOKENS)
        with pytest.raises(residuum.InputError, match="holds no position"):
            model.trace(TOKENS).resume(residuum.zero(Z, at=at))
    with pytest.raises(residuum.InputError, match="holds no position"):
        model.under(residuum.zero(Z, at="20..")).generate(TOKENS[0], 3)
    with pytest.raises(residuum.InputError, match="empty"):
        model.under(residuum.zero(Z, head=[]))
    with pytest.raises(residuum.InputError):
        model.under(residuum.project_out(("resid_pre", 1), np.zeros(48)))


def test_hooks_that_are_set_hold_in_the_cache_and_in_generation(model):
    changed = model.under("zero head 1.2")
    with model.hooks([(Z, zero_head)]):
        same(model.run_with_cache(TOKENS)[1]["mlp_out", 1], changed.run_with_cache(TOKENS)[1]["mlp_out", 1])
        same(model.generate(TOKENS[0], 5, seed=1), changed.generate(TOKENS[0], 5, seed=1))
        with pytest.raises(residuum.InputError, match="reset_hooks"):
            model.trace(TOKENS)
    assert model.run_with_cache(TOKENS)[1][Z][:, :, 2].any()


VECTOR = np.linspace(-1, 1, 48)
CHANGES = [
    "zero head 1.2,0.1 at=-1",
    "scale neuron 0.7 by=3",
    "knockout attn 1 at=-1 keys=0..2",
    residuum.add(("resid_pre", 1), VECTOR, at=[1, -1]),
    residuum.replace(("v", 0), VECTOR[:12], head=[1, 3], at=slice(1, 3)),
    residuum.project_out(("mlp_out", 0), VECTOR),
    residuum.knockout(0, keys=1, head=2, at=range(2, 5)),
]


@pytest.mark.parametrize("change", CHANGES, ids=str)
def test_resuming_gives_the_bits_of_a_full_pass(model, change):
    expected = model.under(change)(TOKENS)
    assert not np.array_equal(expected, model(TOKENS))
    same(model.trace(TOKENS).resume(change), expected)
    under_another = model.under("scale mlp 0 by=2")
    same(under_another.trace(TOKENS).resume(change), under_another.under(change)(TOKENS))


def test_a_mean_is_over_the_traces_prompts(model):
    values = model.run_with_cache(TOKENS)[1]["mlp_out", 0]
    first = residuum.replace(("mlp_out", 0), values[:, 0].mean(0), at=0)
    others = residuum.replace(("mlp_out", 0), values[:, 1:].mean((0, 1)), at="1..")
    resumed = model.trace(TOKENS).resume("mean mlp 0")
    np.testing.assert_allclose(resumed, model.under(first, others)(TOKENS), atol=1e-5)
    same(model.under("mean mlp 0", task=TOKENS)(TOKENS), resumed)


def test_patching_from_another_run(model):
    corrupt = model.run_with_cache(TOKENS[::-1])[1]
    trace = model.trace(TOKENS)

    def by_hand(z, hook, head):
        z[:, -1, head] = corrupt[hook.name][:, -1, head]

    each = trace.resume_each(residuum.patch(Z, corrupt, head=head, at=-1) for head in range(4))
    for head in range(4):
        hooks = [(Z, functools.partial(by_hand, head=head))]
        same(each[head], model.run_with_hooks(TOKENS, hooks, return_type="last"))
    patched = trace.resume_with_cache(residuum.patch(("pattern", 0), corrupt))[1]
    same(patched["pattern", 0], corrupt["pattern", 0])
    same(trace["pattern", 0], corrupt["pattern", 0][::-1])


def test_a_backward_pass_gives_the_slope(model):
    rng = np.random.default_rng(0)
    weights, step = rng.normal(size=(2, 97)), 1e-3 * rng.normal(size=(2, 5, 4, 12))
    gradient = model.trace(TOKENS).backward("logits", weights, names_filter=Z)[Z]

    def value(sign):
        return (
            model.run_with_hooks(TOKENS, [(Z, lambda z, hook: z + sign * step)], return_type="last") * weights
        ).sum()

    assert (gradient * step).sum() == pytest.approx((value(1) - value(-1)) / 2, rel=0.02)


def test_a_head_that_is_named_twice_is_changed_once(model):
    same(model.under(residuum.scale(Z, 2, head=[1, 1]))(TOKENS), model.under("scale head 1.1 by=2")(TOKENS))


def test_a_cache_does_not_show_what_a_hook_wrote_for_later_keys(model):
    with model.hooks([(("pattern", 0), lambda pattern, hook: np.ones_like(pattern))]):
        same(model.run_with_cache(TOKENS)[1]["pattern", 0][0, 0], np.tri(5))
