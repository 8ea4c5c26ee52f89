"""What the methods take and give that only Python has: values in place of files, functions, and what they made."""

import json

import numpy as np
import pytest
from conftest import PROMPT, REFERENCE, TASK, TOKENS, same

import residuum


@pytest.mark.parametrize(
    ("flags", "keywords"),
    [
        ("", {}),
        ("--site resid --at each --with clean", {"site": "resid", "at": "each", "source": "clean"}),
        ("--site mlp --with zero --metric kl", {"site": "mlp", "source": "zero", "metric": "kl"}),
        ("--site neuron --layers 1 --at -1", {"site": "neuron", "layers": 1, "at": -1}),
        ("--site attn --window 2 --with mean", {"site": "attn", "window": 2, "source": "mean"}),
        ("--knockout 0..2 --at -1", {"knockout": slice(0, 2), "at": -1}),
        ("--metric loss --loss-at 1,2 --bos", {"metric": "loss", "loss_at": [1, 2], "prepend_bos": True}),
        ("--mark verb=went --at each:verb,-1", {"marks": {"verb": "went"}, "at": "each:verb,-1"}),
        ("--site resid", {"site": "resid_pre"}),
        ("--chat --site mlp", {"chat": True, "site": "mlp"}),
        ("--estimate --steps 3", {"estimate": True, "steps": 3}),
        ("--top 2", {"top": 2}),
        ("--fast --at each", {"fast": True, "at": "each"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*space")
def test_sweep(model, command, flags, keywords):
    expected = command("sweep", "--task", "task.jsonl", *flags.split())
    sweep = model.sweep(TASK, **keywords)
    same(sweep.metric, expected["metric"])
    assert (sweep.baseline, sweep.axes, sweep.fast) == (expected["baseline"], expected["axes"], expected.get("fast"))
    same(sweep.effect, sweep.metric - sweep.baseline)
    same(sweep.measured, expected.get("measured", np.full(sweep.metric.shape, "estimate" not in keywords)))


def test_a_task_is_a_file_or_values(model, folder):
    expected = model.sweep(TASK).metric
    as_ids = [{key: model.to_tokens(text)[0] for key, text in pair.items()} for pair in TASK]
    renamed = [{"prompt" if key == "clean" else key: text for key, text in pair.items()} for pair in TASK]
    for task in (folder / "task.jsonl", str(folder / "task.jsonl"), as_ids, iter(TASK)):
        same(model.sweep(task).metric, expected)
    same(model.sweep(renamed, keys={"clean": "prompt"}).metric, expected)


def test_changes_hold_in_a_sweep(model, command):
    changes = ["mean mlp 0 at=-1", "corrupt head 0.1"]
    expected = command("sweep", "--task", "task.jsonl", "--per-prompt", "--do", changes[0], "--do", changes[1])
    sweep = model.under(*changes).sweep(TASK, per_prompt=True)
    same(sweep.per_prompt, expected["per_prompt"]["metric"])
    same(sweep.baseline_per_prompt, expected["per_prompt"]["baseline"])


def test_a_function_as_the_metric(model):
    seen = set()

    def difference(logits, example):
        seen.add(example.index)
        assert model.to_string(example.clean) == TASK[example.index]["clean"]
        return logits[example.answer] - logits[example.foil]

    np.testing.assert_allclose(model.sweep(TASK, metric=difference).metric, model.sweep(TASK).metric, atol=1e-5)
    assert seen == {0, 1, 2, 3}


def test_paths(model, command):
    expected = command("paths", "--task", "task.jsonl", "--to", "q:1.0,1.2", "--to", "mlp:1", "--from", "mlps")
    same(model.paths(TASK, ["q:1.0,1.2", "mlp:1"], senders="mlps").metric, expected["metric"])
    same(model.paths(TASK, at=-1).metric, command("paths", "--task", "task.jsonl", "--at", "last")["metric"])


def test_evaluate(model, command):
    expected = command("eval", "--task", "task.jsonl", "--per-prompt")
    found = model.evaluate(TASK)
    assert (found.metric, found.error, found.accuracy) == (expected["metric"], expected["error"], expected["accuracy"])
    same(found.per_prompt, expected["per_prompt"]["metric"])


def test_attribute(model, command):
    expected = command("attribute", "--task", "task.jsonl", "--sources", "1.2", "--neurons", "0")
    found = model.attribute(TASK, sources=[(1, 2)], neurons=0)
    for key in ("total", "embed", "heads", "mlps", "bias"):
        same(getattr(found, key), expected[key])
    assert (found.sources, found.neurons) == (expected["sources"], expected["neurons"])


def test_lens(model, command):
    expected = command("lens", "--prompt", PROMPT, "--top", 3, "--track", " Mary")
    lens = model.lens(PROMPT, top=3)
    same(lens.top_tokens[:, -1], [[entry["id"] for entry in layer] for layer in expected["layers"]])
    same(lens.logits[:, -1], [[entry["logit"] for entry in layer] for layer in expected["layers"]])
    same(lens.logits[-1, :, 0], model(PROMPT)[0].max(-1))
    tracked = model.track([PROMPT], " Mary", at="each")
    same(tracked.rank, expected["rank"])
    same(tracked.probability, expected["probability"])


def test_attention(model, command):
    same(model.attention(PROMPT, "1.0..4").pattern, model.run_with_cache(PROMPT)[1]["pattern", 1][0])
    expected = command("attention", "--task", "task.jsonl", "--from", "-1", "--to", "1")
    same(model.attention_between(TASK, -1, 1).attention, expected["attention"])


def test_gradients_give_the_commands_estimates(model, command):
    expected = command("sweep", "--task", "task.jsonl", "--estimate")
    gradients = model.gradients(TASK, "z").stack_activation("z")
    clean, corrupt = (model.run_with_cache([pair[key] for pair in TASK])[1] for key in ("clean", "corrupt"))
    change = corrupt.stack_activation("z") - clean.stack_activation("z")
    estimate = expected["baseline"] + (gradients * change).sum((2, 4)).mean(1)
    np.testing.assert_allclose(estimate, expected["metric"], atol=1e-4)


def test_direction(model, command, tmp_path):
    sets = [[pair[key] for pair in TASK[:2]] for key in ("clean", "corrupt")]
    for name, prompts in zip(("more.txt", "less.txt"), sets, strict=True):
        (tmp_path / name).write_text("\n".join(prompts))
    expected = command("direction", "--positive", tmp_path / "more.txt", "--negative", tmp_path / "less.txt")
    found = model.direction(*sets)
    same(found.direction, expected["direction"])
    found.save(tmp_path / "direction.json")
    from_file = model.under(f"add resid 1 file={tmp_path}/direction.json by=3")
    same(model.under(found.add(1, by=3))(PROMPT), from_file(PROMPT))
    with pytest.raises(residuum.InputError, match="overwrite"):
        found.save_csv(tmp_path / "direction.json")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("goal", "size"), [("max_heads", 6), ("max_edges", 40)])
def test_discover_and_judge(model, command, tmp_path, goal, size):
    expected = command("discover", "--task", "task.jsonl", "--" + goal.replace("_", "-"), size)
    found = model.discover(TASK, **{goal: size})
    assert found.members
    assert found.whole == expected["whole"]
    assert found.members == [effect["name"] for effect in expected["effects"]]
    assert found.effects == expected["effects"]

    found.save(tmp_path / "circuit.json")
    expected = command("judge", "--task", "task.jsonl", "--circuit", tmp_path / "circuit.json")["judgement"]
    for circuit in (found, tmp_path / "circuit.json", found.members):
        assert model.judge(TASK, circuit).judgement == expected


@pytest.mark.parametrize("has_transcoders", [False, True])
def test_graph(model, command, tmp_path, has_transcoders):
    transcoders = tmp_path / "transcoders" if has_transcoders else None
    if transcoders:
        training = "sae train --transcode --corpus text.txt --features 32 -k 4 --steps 5 --batch 32"
        command(*training.split(), "--out", transcoders)
    flags = ["--transcoders", transcoders] if transcoders else []
    expected = command("graph", "--prompt", PROMPT, "--max-features", 50, *flags)
    graph = model.graph(PROMPT, transcoders, max_features=50)
    assert graph.nodes == [node["node_id"] for node in expected["nodes"]]
    assert graph.weight.size and graph.completeness == expected["completeness"]
    for end in ("source", "target"):
        assert [graph.nodes[index] for index in getattr(graph, end)] == [link[end] for link in expected["links"]]
    same(graph.weight, [link["weight"] for link in expected["links"]])
    graph.save(tmp_path / "graph.json")
    assert json.loads((tmp_path / "graph.json").read_text()).items() <= expected.items()
    graph.save(tmp_path / "graph.json", scan="gpt2-small")
    assert json.loads((tmp_path / "graph.json").read_text())["metadata"]["scan"] == "gpt2-small"


def test_probe(model, command, tmp_path):
    sentences = [{"text": pair[key], "label": key} for pair in TASK for key in ("clean", "corrupt")]
    file = tmp_path / "labels.jsonl"
    file.write_text("\n".join(map(json.dumps, sentences)))
    expected = command("probe", "--train", file, "--test", file, "--out", tmp_path / "probe.json")
    probes = model.probe(sentences, file)
    same(probes.accuracy, expected["accuracy"])
    probe = probes[probes.best]
    same(probe.direction("clean"), residuum.Probe.load(tmp_path / "probe.json").direction("clean"))
    stream = model.run_with_cache([sentence["text"] for sentence in sentences])[1][probe.site]
    is_right = probe.predict(stream[:, -1]) == [sentence["label"] for sentence in sentences]
    assert is_right.mean() == probes.accuracy[probes.best]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_edit(model, command, folder, tmp_path):
    flags = ["--prompt", "When {} went to", "--subject", "Mary", "--target", "Dan", "--corpus", "text.txt"]
    expected = command("edit", *flags, "--cache", tmp_path, "--save", tmp_path / "edit.safetensors")
    before = model(PROMPT)
    edit = model.edit({"prompt": "When {} went to", "subject": "Mary", "target_new": "Dan"}, folder / "text.txt")
    assert edit.after["perplexity"] == expected["after"]["perplexity"] != edit.before["perplexity"]
    edited = model.with_edit(edit)
    same(edited(PROMPT), model.with_edit(tmp_path / "edit.safetensors")(PROMPT))
    edited.save_pretrained(tmp_path / "edited")
    same(residuum.Model.load(tmp_path / "edited")(PROMPT), edited(PROMPT))
    same(model(PROMPT), before)


def test_setting_a_neurons_value(model):
    edited = model.with_neuron(0, 7, np.zeros(48))
    assert not edited.W_out[0, 7].any() and model.W_out[0, 7].any()
    np.testing.assert_allclose(edited(TOKENS), model.under("zero neuron 0.7")(TOKENS), atol=1e-5)


def test_an_autoencoder_gives_saelens_features(model):
    folder = REFERENCE / "sae/topk"
    rows, expected = (json.loads((folder / name).read_text()) for name in ("input.json", "expected.json"))
    sae = model.load_sae(folder, ("resid_pre", 1), centre=False)
    np.testing.assert_allclose(sae.encode(rows), expected["features"], atol=1e-5)
    np.testing.assert_allclose(sae([rows]), [expected["reconstruction"]], atol=1e-5)
    assert sae.W_dec.shape == (96, 48)


def test_autoencoders(model, command, folder, tmp_path):
    site, text, theirs = "blocks.1.hook_resid_pre", folder / "text.txt", tmp_path / "theirs"
    command("sae", "train", "--corpus", text, "--site", site, "-k", 4, "--steps", 5, "--batch", 64, "--out", theirs)
    sae = model.train_sae(text, site, active=4, steps=5, batch=64)
    same(sae.W_dec, model.load_sae(theirs).W_dec)
    sae.save(tmp_path / "ours")

    def of_ours(*arguments):
        return command("sae", *arguments, "--sae", tmp_path / "ours")

    assert sae.evaluate(text).loss == of_ours("eval", "--corpus", text)["loss"]
    expected = of_ours("sweep", "--task", "task.jsonl", "--top", 3)
    sweep = sae.sweep(TASK, top=3)
    same(sweep.features, expected["features"])
    same(sweep.metric, expected["metric"])
    feature = expected["features"][0]
    assert sae.feature(feature, text).features == of_ours("feature", feature, "--corpus", text)["features"]


def test_the_other_model_may_be_a_loaded_one_with_an_adapter(model, folder):
    adapter = REFERENCE.parent / "fixtures/adapters/fan-in-fan-out"
    tuned = residuum.Model.load(folder, adapter=adapter)
    found = model.sweep(site="weights", other=tuned, corpus=TOKENS, metric="kl")
    # The adapter has the embedding and every bias, so each matrix differs.
    assert found.metric.shape == (2, 6) and (found.metric > 0).all()
    assert "embedding" in found.also_differs
    assert not model.sweep(site="weights", other=folder, corpus=TOKENS, metric="kl").metric.any()
    with pytest.raises(residuum.InputError, match="cannot have its own"):
        model.sweep(site="weights", other=tuned.under("zero mlp 0"), corpus=TOKENS, metric="kl")
