"""Every command gives the same result in the shell and in Python: its figures, its warnings and its files."""

import json
import re
import textwrap
import warnings
from pathlib import Path

import numpy as np
import pytest
from conftest import PROMPT, TASK

import residuum
from residuum import _methods, _stub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ONE = {"prompt": PROMPT}
ON_TASK = {"task": "task.jsonl"}
TEXT = {"corpus": "text.txt"}
TRAINING = {**TEXT, "features": 16, "active": 4, "steps": 5, "batch": 16}

# Each call's keywords. A method that has none here is given the task or the prompt, whichever it takes.
CASES = {
    "activations": [{**ON_TASK, "sites": ["blocks.*.hook_mlp_out"], "at": -1, "out": "out"}],
    "attention": [{**ONE, "heads": "1.2,0.1"}],
    "attention_between": [{**ON_TASK, "from_": -1, "to": 1}],
    "attribute": [{**ON_TASK, "sources": "1.2", "neurons": 0}],
    "bigram": [{"token": " Mary"}, {"strongest": True, "top": 3}, TEXT],
    "bigram_fit": [{**TEXT, "rank": 4, "epochs": 2, "out": "out"}],
    "causal_trace": [{**ONE, "subject": "Mary", "samples": 2}],
    "compose": [{}, {"head": "1.2"}],
    "direction": [{"positive": "task.jsonl", "negative": "other.txt", "out": "out"}],
    "discover": [
        {**ON_TASK, "max_heads": 4, "judge": True, "out": "out"},
        {**ON_TASK, "max_edges": 1},
        {**ON_TASK, "mib": True, "eap": "out"},
    ],
    "edit": [
        {"prompt": "When {} went to", "subject": "Mary", "target": "Dan", **TEXT, "cache": "cache", "save": "out"},
        {"neuron": "0.1", "scale": -20000},
    ],
    "evaluate": [ON_TASK, {"prompt": PROMPT + " ", "answer": [" Mary"], "per_prompt": True}],
    "graph": [{**ONE, "max_features": 20, "out": "out"}, {**ONE, "transcoders": "transcoders"}],
    "heads": [{}, {**ONE, **ON_TASK}],
    "info": [{}],
    "intervene": [{**ON_TASK, "heads": "1.1", "source": "mean"}, {**ON_TASK, "do": ["scale mlp 0 by=0,2"]}],
    "jacobian": [{**TEXT, "context": 8, "max_tokens": 16, "skip": 1, "out": "out"}],
    "judge": [{**ON_TASK, "heads": "1.1,0.2", "show_edges": 2}],
    "lens": [ONE],
    "logits": [{**ONE, "all": True, "prepend_bos": True}, {"prompt_file": "blank-line.txt"}],
    "merge": [{"shares": ["share.json"]}],
    "neuron": [{"neurons": "1.3", **TEXT, "top": 2}, {"agreement": True, **TEXT, "sample": 5}],
    "ov": [{"head": "1.1", "id": 5}, {"head": "1.1"}],
    "probe": [{"train": "labels.jsonl", "test": "labels.jsonl", "out": "out"}],
    "qk": [{"head": "1.1", "token": " Mary"}],
    "replies": [{**ONE, "max_tokens": 4, "temperature": 0.8}, {**ON_TASK, "max_tokens": 2, "heads": "1.1"}],
    "sae_encode": [{"sae": "sae", "input": "vectors.json"}],
    "sae_eval": [{"sae": "sae", **TEXT}, {"sae": "transcoders", **TEXT}],
    "sae_feature": [{"features": [1], "sae": "sae", **TEXT}],
    "sae_sweep": [{"sae": "sae", **ON_TASK, "top": 3}],
    "sae_train": [{**TRAINING, "site": "blocks.1.hook_resid_pre", "out": "out"}],
    "sweep": [ON_TASK, {**ON_TASK, "top": 2, "per_prompt": True}, {**ON_TASK, "site": "mlp", "fast": True}],
    "task": [{"name": "ioi", "count": 2}],
    "track": [{**ON_TASK, "token": " Mary"}],
    "trigrams": [{"head": "1.1", "top": 3}],
}


def cases():
    for name, call in _methods.FUNCTIONS.items():
        usual = ON_TASK if "task" in call.command.keywords else ONE if "prompt" in call.command.keywords else {}
        for keywords in CASES.get(name, [usual]):
            yield pytest.param(name, keywords, id=name, marks=[pytest.mark.gpt2] * (name == "task"))


def flags(name, keywords):
    """The command line of a call."""
    command = _methods.FUNCTIONS[name].command
    words = command.name.split()
    for keyword, value in keywords.items():
        parameter = command.keywords[keyword].parameter
        flag = "" if parameter["is_positional"] else f"--{parameter['name'].replace('_', '-')}="
        words += [flag[:-1]] if value is True else [f"{flag}{each}" for each in np.atleast_1d(value)]
    return words


@pytest.fixture(scope="module")
def inputs(folder, command):
    """The model's folder, with a file of every kind that a command reads."""
    sentences = [{"text": pair[key], "label": key} for pair in TASK for key in ("clean", "corrupt")]
    (folder / "labels.jsonl").write_text("\n".join(map(json.dumps, sentences)))
    (folder / "other.txt").write_text("\n".join(pair["corrupt"].replace(" ", "\u00a0", 1) for pair in TASK[:2]))
    (folder / "blank-line.txt").write_text(PROMPT + "\n\n")
    (folder / "vectors.json").write_text(json.dumps(np.eye(2, 48).tolist()))
    command(*flags("sae_train", {**TRAINING, "site": "blocks.1.hook_resid_pre", "prepend_bos": True, "out": "sae"}))
    command(*flags("sae_train", {**TRAINING, "transcode": "all", "out": "transcoders"}))
    command(*flags("sweep", {**ON_TASK, "shard": "0/1", "out": "share.json"}))
    return folder


def without_times(text):
    return re.sub(rb'"seconds": ?[^,}]+', b'"seconds":0', text)


def written(path):
    """The bytes of a file, or of each file in a folder. It is then moved out of the next call's way."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path] if path.exists() else []
    contents = [without_times(file.read_bytes()) for file in files if file.is_file()]
    if files:
        path.rename(path.with_name(f"was-{len(list(path.parent.iterdir()))}"))
    return contents


@pytest.mark.parametrize(("name", "keywords"), list(cases()))
def test_a_command_gives_the_same_both_ways(name, keywords, inputs, command, monkeypatch, tmp_path):
    monkeypatch.chdir(inputs)
    # The tiny model's tokenizer lacks the words of the built-in tasks.
    model = "openai-community/gpt2" if name == "task" else "."
    takes_model = name not in _methods.WITHOUT_MODEL
    has_figures = name not in ("activations", "jacobian", "info", "task")
    csv = ["--csv", tmp_path / "shell.csv"] * has_figures
    expected = command(*flags(name, keywords), *csv, model=model if takes_model else None)
    files = written(Path("out"))

    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        result = getattr(residuum.Model.load(model) if takes_model else residuum, name)(**keywords)
    assert [str(warning.message) for warning in raised] == result.warnings == expected["warnings"]
    assert written(Path("out")) == files

    found = result.to_dict()
    assert found.keys() == expected.keys()
    for key in found.keys() - {"seconds"}:
        assert found[key] == expected[key], key
    # These few attributes are arrays or lists of ids, where JSON has objects.
    for key in found.keys() - {"seconds", "per_prompt", "nodes"}:
        attribute = getattr(result, key)
        if isinstance(attribute, np.ndarray):
            np.testing.assert_array_equal(attribute, np.array(expected[key], attribute.dtype), strict=True)
        else:
            assert attribute == expected[key] or expected[key] is None and np.isnan(attribute), key

    assert repr(result)
    result.save_html(tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().startswith("<!DOCTYPE html>")
    if has_figures and name != "sae_train":
        result.save_csv(tmp_path / "python.csv")
        assert (tmp_path / "python.csv").read_bytes() == (tmp_path / "shell.csv").read_bytes()


def test_python_has_every_command_that_the_help_lists(command):
    listed = set(re.findall(r"^  ([a-z]+)  +[A-Z]", command("--help", model=None, text=True), re.MULTILINE))
    assert listed - {"completions"} == {call.command.name.split()[0] for call in _methods.FUNCTIONS.values()}


@pytest.mark.parametrize("name", _methods.FUNCTIONS)
def test_a_method_has_a_docstring_for_each_keyword(name):
    call = _methods.FUNCTIONS[name]
    assert getattr(residuum if name in _methods.WITHOUT_MODEL else residuum.Model, name) is call
    for keyword in call.command.keywords:
        assert re.search(rf"^{keyword}: \w", call.__doc__, re.MULTILINE), keyword


@pytest.mark.parametrize("name", _methods.FUNCTIONS)
def test_the_stub_is_true_of_each_method_that_it_declares(name):
    stub = Path(_methods.__file__).with_suffix(".pyi").read_text()
    advice = "python -m residuum._stub > python/residuum/_methods.pyi"
    if f"def {name}(" not in stub:
        pytest.skip(f"type checkers do not know this method until you run: {advice}")
    declared = _stub.declared(_methods.FUNCTIONS[name])
    assert declared in stub or textwrap.indent(declared, "    ") in stub, f"run: {advice}"


@pytest.mark.gpt2
def test_an_edit_that_breaks_the_model_says_so(gpt2):
    with pytest.warns(UserWarning, match="repeats itself"):
        edit = gpt2.edit(neuron=(8, 430), scale=-20000)
    assert edit.after["fluency"] < edit.before["fluency"]


def test_a_transcoders_feature_is_scaled_on_the_prompt_of_each_call(inputs, command, monkeypatch):
    monkeypatch.chdir(inputs)
    model = residuum.Model.load(".")
    node = next(node for node in model.graph(PROMPT, "transcoders").nodes if re.fullmatch(r"\d+_\d+_\d+", node))
    change = f"scale feature {node} by=9 transcoders=transcoders"
    expected = np.array(command("logits", "--prompt", PROMPT, "--all", "--do", change)["logits"], np.float32)
    changed = model.under(change)
    for logits in (changed(PROMPT)[0], changed.logits(PROMPT, all=True).logits, changed.trace(PROMPT).resume()[0]):
        np.testing.assert_array_equal(logits, expected, strict=True)
    assert not np.array_equal(expected, model(PROMPT, prepend_bos=True)[0])
    graph = command("graph", "--prompt", PROMPT, "--transcoders", "transcoders", "--do", change)
    assert changed.graph(PROMPT, "transcoders").to_dict()["links"] == graph["links"]


def test_what_the_library_logs_is_a_warning_of_every_later_result(inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    model = residuum.Model.load(".")
    model.direction("task.jsonl", "other.txt").save("warned.json")
    with pytest.warns(UserWarning, match="was made with a warning"):
        steered = model.under("add resid 1 file=warned.json")
    assert "was made with a warning" in steered.evaluate(TASK).warnings[0]
    assert model.evaluate(TASK).warnings == []


def test_a_refusal_names_keywords_and_a_method_refuses_changes_that_it_cannot_honour(model):
    with pytest.raises(residuum.InputError, match="`knockout` cannot be used with `source`"):
        model.sweep(TASK, knockout=0, source="zero")
    with pytest.raises(residuum.InputError, match="cannot honour"):
        model.under("zero mlp 0").verify(PROMPT)
    with pytest.raises(TypeError, match="fast"):
        model.lens(PROMPT, fast=True)
