"""Defaults on which Python and the command must agree."""

import json
import shutil

import numpy as np
import pytest
from conftest import PROMPT, TASK, same

import residuum


@pytest.fixture(scope="module")
def adds_bos(folder, tmp_path_factory):
    """The tiny model, with a tokenizer that puts the token 1 before every text."""
    own = tmp_path_factory.mktemp("adds-bos")
    shutil.copytree(folder, own, dirs_exist_ok=True)
    tokenizer = json.loads((own / "tokenizer.json").read_text())
    first = {"SpecialToken": {"id": "first", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text],
        "special_tokens": {"first": {"id": "first", "ids": [1], "tokens": ["first"]}},
    }
    (own / "tokenizer.json").write_text(json.dumps(tokenizer))
    return own


@pytest.mark.parametrize("default", [False, True])
@pytest.mark.parametrize("asked", [None, False, True])
def test_one_rule_says_how_a_prompt_starts(adds_bos, tmp_path, default, asked):
    model = residuum.Model.load(adds_bos, default_prepend_bos=default)
    ids = model.to_tokens(PROMPT, prepend_bos=False)[0].tolist()
    assert ids[0] != 1
    for prompt, has_bos in [(PROMPT, asked is not False), (ids, asked is True)]:
        expected = [1] * has_bos + ids
        assert model.to_tokens(prompt, prepend_bos=asked)[0].tolist() == expected
        (tmp_path / "task.jsonl").write_text(json.dumps({"clean": prompt}))
        loss = model(expected, return_type="loss", prepend_bos=False)
        for task in ([prompt], [{"clean": prompt}], tmp_path / "task.jsonl"):
            assert model.evaluate(task, metric="loss", prepend_bos=asked).metric == pytest.approx(loss, abs=1e-6)


@pytest.mark.pandas
def test_ids_in_a_data_frame_are_taken_as_those_in_a_list_are(adds_bos):
    import pandas

    model = residuum.Model.load(adds_bos, default_prepend_bos=True)
    task = [{"clean": [5, 17, 22]}]
    assert model.evaluate(pandas.DataFrame(task)).metric == model.evaluate(task).metric


def test_a_graphs_node_names_the_same_token_as_in_the_command(gpt2):
    prompt = "The Eiffel Tower stands in the city of"
    paris = gpt2.to_single_token(" Paris")
    before = gpt2(prompt, "last", prepend_bos=True)[0].astype(float)
    changed = gpt2.under("scale feature 0_132_8 by=0")
    after = changed(prompt, "last")[0].astype(float)
    same(changed(prompt, "last"), changed(prompt, "last", prepend_bos=True))
    assert (after - after.mean() - before + before.mean())[paris] == pytest.approx(-0.480, abs=1e-3)


def test_a_trace_takes_a_graphs_node_only_if_it_starts_as_a_graph_does(model):
    change = "scale feature 0_3_2 by=0"
    with pytest.raises(residuum.InputError, match="prepend_bos=True"):
        model.trace(PROMPT).resume(change)
    same(model.trace(PROMPT, prepend_bos=True).resume(change), model.under(change)(PROMPT))


def test_the_loss_of_messages_counts_only_their_own_tokens(model, command):
    messages = [{"role": "user", "content": PROMPT}]
    expected = command("loss", "--chat", "--prompt", PROMPT)
    assert None in expected["loss"]
    for loss in (model(messages, "loss"), model.trace(messages).resume(return_type="loss")):
        assert loss == pytest.approx(expected["mean"], abs=1e-9)
    each = model(messages, "loss", loss_per_token=True)[0]
    np.testing.assert_allclose(each, np.array(expected["loss"], dtype=float))
    whole = command("loss", "--tokens", ",".join(map(str, expected["tokens"])))
    assert model(model.to_tokens(messages), "loss") == pytest.approx(whole["mean"], abs=1e-9)


def test_a_change_to_generated_tokens_is_refused_where_none_is_run(model, folder):
    steered = model.under("zero mlp 0 at=generated")
    sentences = [{"text": "a Mary", "label": "name"}, {"text": "went to", "label": "other"}]
    for call in (
        lambda: steered.probe(sentences, sentences),
        lambda: steered.train_sae(folder / "text.txt", site="blocks.1.hook_resid_pre", features=64, steps=1),
        lambda: steered.gradients(TASK),
        lambda: steered.gradients([{"clean": [5, 6], "answer": [7, 8]}], metric="loss"),
        lambda: steered.generate(PROMPT, 1),
    ):
        with pytest.raises(residuum.InputError, match="nothing is generated"):
            call()
    steered.generate(PROMPT, 2)
    steered.gradients([{"clean": [5, 6], "answer": [7, 8]}], metric="logprob")


def test_a_warning_travels_with_its_result(model, command, folder, tmp_path):
    task = [{**example, "clean": example["clean"] + "\u00a0"} for example in TASK]
    with pytest.warns(UserWarning, match="no-break space"):
        direction = model.direction(task, TASK)
    assert "no-break space" in direction.warnings[0]
    direction.save_html(tmp_path / "page.html")
    assert "no-break space" in (tmp_path / "page.html").read_text()
    direction.save(tmp_path / "direction.json")
    later = command("logits", "--prompt", PROMPT, "--do", f"add resid 1 file={tmp_path / 'direction.json'}")
    assert "no-break space" in later["warnings"][0]
    with pytest.warns(UserWarning, match="was made with a warning"):
        steered = model.under(f"add resid 1 file={tmp_path / 'direction.json'}")
    assert "no-break space" in steered.evaluate(TASK).warnings[0]
    assert model.evaluate(TASK).warnings == []


def test_the_name_of_a_task_is_not_scored_as_a_prompt(model, tmp_path):
    path = tmp_path / "task.jsonl"
    path.write_text('{"clean": [5, 6, 7]}')
    for name in (str(path), "@ioi:2"):
        with pytest.raises(residuum.InputError, match="name of a task; give that as `task`"):
            model.loss(name)
    assert model.loss(task=path).mean > 0
    assert model.loss("no-such-file.jsonl").mean > 0


def test_a_wrong_argument_is_refused_by_its_name(model):
    with pytest.raises(residuum.InputError, match="`temperature`"):
        model.replies(PROMPT, temperature=float("nan"))
    with pytest.raises(TypeError, match="expected heads"):
        model.intervene(TASK, heads=1.10)
    with pytest.raises(TypeError, match="the keywords are"):
        model.loss(PROMPT, html="page.html")
