"""Fails unless a command sweeps a tiny checkpoint's heads as transformers does, and draws the page.

    python check_installed.py RESIDUUM FOLDER

FOLDER is a copy of one in `tests/reference/families`. The command runs there, and writes there.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

TOLERANCE = 1e-4


def figures(sweep: dict[str, Any]) -> list[float]:
    """The baseline, and then the cells of a sweep by layer and head."""
    return [sweep["baseline"], *(cell for layer in sweep["metric"] for cell in layer)]


def main() -> None:
    residuum, folder = (Path(argument).resolve() for argument in sys.argv[1:])
    reference = json.loads((folder / "expected.json").read_text())
    (folder / "task.jsonl").write_text(json.dumps(reference["task"]))
    command = [str(residuum), "sweep", "--model", ".", "--task", "task.jsonl", "--json", "--html", "sweep.html"]
    sweep = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)

    pairs = list(zip(figures(reference), figures(sweep), strict=True))
    wrong = [(expected, actual) for expected, actual in pairs if not abs(expected - actual) < TOLERANCE]
    if wrong:
        sys.exit(f"{len(wrong)} of {len(pairs)} figures differ; the first is {wrong[0][1]}, not {wrong[0][0]}")
    if "<script" not in (folder / "sweep.html").read_text(encoding="utf-8"):
        sys.exit("the page lacks the scripts that draw it")
    print(f"all {len(pairs)} figures agree")


if __name__ == "__main__":
    main()
