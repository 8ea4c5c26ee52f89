"""Tiny models, a small task, and the command line to compare with.

The tests need the installed package, and `residuum` on the PATH or in RESIDUUM_COMMAND.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import residuum

ROOT = Path(__file__).parents[2]
REFERENCE = ROOT / "tests/reference"
CHECKPOINTS = sorted([*REFERENCE.glob("tiny/*"), *REFERENCE.glob("families/*")])

TOKENS = [[5, 17, 22, 8, 13], [9, 3, 3, 20, 1]]
RAGGED = [[5, 17, 22, 8, 13], [9, 3]]
PROMPT = "When Mary and John went to"
NAMES = [("Mary", "John", "Dan"), ("Dan", "Mark", "Mary"), ("John", "Dan", "Mark"), ("Mark", "Mary", "John")]
TASK = [
    {"clean": f"When {a} and {b} went to", "corrupt": f"When {c} and {b} went to", "answer": f" {a}", "foil": f" {b}"}
    for a, b, c in NAMES
]


def same(found, expected):
    """Equality to the bit, and in shape."""
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected, dtype=np.asarray(found).dtype), strict=True)


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny GPT-2 with a tokenizer, a task and a text."""
    folder = tmp_path_factory.mktemp("model")
    shutil.copytree(REFERENCE / "tiny/gpt2-relu", folder, dirs_exist_ok=True)
    shutil.copy(ROOT / "tests/fixtures/tokenizer/tokenizer.json", folder)
    template = "{% for message in messages %}{{ message.content }}. {% endfor %}When"
    config = {"chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "task.jsonl").write_text("\n".join(map(json.dumps, TASK)))
    (folder / "text.txt").write_text("When Mary and John went to the park, Dan gave 12 keys to Mark.\n" * 40)
    return folder


@pytest.fixture
def model(folder):
    return residuum.Model.load(folder)


@pytest.fixture(scope="session")
def gpt2():
    return residuum.Model.load("openai-community/gpt2")


@pytest.fixture(params=CHECKPOINTS, ids=lambda path: path.name)
def checkpoint(request):
    return request.param


@pytest.fixture(scope="session")
def command(folder):
    """Runs the command line on the tiny model, in its folder, and gives its JSON."""

    def run(*arguments, model=".", text=False):
        program = os.environ.get("RESIDUUM_COMMAND", "residuum")
        line = [program, *map(str, arguments), *["--model", model] * (model is not None), "--json"]
        done = subprocess.run(line, cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout if text else json.loads(done.stdout)

    return run
