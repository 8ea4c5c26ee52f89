"""Runs the examples of the README and `docs/`, and holds each to what the page shows.

    python scripts/check_manual.py RESIDUUM [PAGE...]

RESIDUUM is the command, in the folder where cargo built it beside the library. The Python that
runs this must have the package. A page's blocks run in order, in one empty folder that has `tasks/`.

- `console`: each `$` line is run, and must print the lines below it, where `…` stands for anything.
  `$ cat FILE` writes those lines to FILE.
- `sh`, `python` and `rust`: the block must succeed. A page's Python blocks share their variables.
  Rust without a `main` gets the variables of `PRELUDE`.

A word after the language marks what cannot be had here:

- `own-data` reads a corpus that the repository lacks. It runs on a stand-in, and must succeed.
- `varies` prints what depends on the CPU. It must succeed.
- `not-run` takes minutes, or needs other programs. Only the flags of its commands are checked.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BLOCK = re.compile(r"^```(\w+) ?(\S*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.MULTILINE)
# The pages leave out a command's progress, its times, and the advice that a slow run earns.
TIMES = re.compile(r"^(?:[a-z ]+: \d+%|downloading: |note: --fast is ).*\n|(?:, |^)[\d.]+ s(?: on \w+)?$", re.MULTILINE)

PRELUDE = """
use residuum::{analysis::*, report::*, text::*, *};
fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    let repo = Repo::open("openai-community/gpt2")?;
    let (model, tokenizer) = (Model::from_repo(&repo)?, Tokenizer::load(&repo)?);
    let tokens = tokenizer.encode("When Mary and John went to the store, John gave a drink to", false)?;
    let [mary, john] = [" Mary", " John"].map(|name| tokenizer.encode_continuation(name));
    let corrupt = tokenizer.encode("When Anna and Mark went to the store, Paul gave a drink to", false)?;
    let task = [Example::new(tokens.clone()).corrupt(corrupt).answer(mary?).foil(john?)];
    let sweep = Experiment::new(&model, &task).sweep(SiteKind::Z, &At::All)?;
"""


class Page:
    """The folder and the state in which one page's blocks run."""

    def __init__(self, residuum: Path, folder: Path) -> None:
        self.built = residuum.parent
        self.folder = folder
        self.assignments = ""
        self.variables: dict[str, object] = {}
        shutil.copytree(ROOT / "tasks", folder / "tasks")
        shutil.copytree(ROOT / "tests/manual", folder, dirs_exist_ok=True)
        # The manual is English prose, so its two halves stand in for a corpus.
        prose = BLOCK.sub("", "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
        (folder / "text.txt").write_text(prose[: len(prose) // 2])
        (folder / "other.txt").write_text(prose[len(prose) // 2 :])

    def shell(self, script: str) -> tuple[int, str]:
        path = os.pathsep.join([str(self.built), str(Path(sys.executable).parent), os.environ["PATH"]])
        done = subprocess.run(
            ["bash", "-ec", self.assignments + script],
            cwd=self.folder,
            env={**os.environ, "PATH": path, "SLURM_ARRAY_TASK_ID": "0"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        return done.returncode, TIMES.sub("", done.stdout)

    def must_succeed(self, script: str) -> Iterator[str]:
        status, printed = self.shell(script)
        if status != 0:
            yield f"{script}\nfailed:\n{printed}"

    def console(self, block: str, compares: bool) -> Iterator[str]:
        parts = COMMAND.split(block)[1:]
        for command, shown in zip(parts[::2], parts[1::2], strict=True):
            if re.match(r"\w+=\"", command):
                self.assignments += command + "\n"
            elif command.startswith("cat "):
                (self.folder / command.removeprefix("cat ")).write_text(shown.rstrip("\n") + "\n")
            elif not compares:
                yield from self.must_succeed(command)
            else:
                status, printed = self.shell(command)
                flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
                shown = re.sub(r"\s*…\s*", "...", shown)
                is_same = doctest.OutputChecker().check_output(shown, printed, flags)
                if not is_same or (status != 0) != ("error:" in shown):
                    yield f"{command}\nshown:\n{shown}\nprinted, with status {status}:\n{printed}"

    def flags(self, block: str) -> Iterator[str]:
        """The command reads its flags in order, so it meets a wrong one before the last, `--help`."""
        for command in re.findall(r"^(?:\$ )?(residuum [^#\n]*)", block.replace("\\\n", ""), re.MULTILINE):
            yield from self.must_succeed(f"{command} --help")

    def python(self, block: str) -> Iterator[str]:
        os.chdir(self.folder)
        try:
            exec(block, self.variables)
        except Exception as error:
            yield f"{block}\nraised {error!r}"

    def rust(self, block: str) -> Iterator[str]:
        (self.folder / "block.rs").write_text(block if "fn main" in block else f"{PRELUDE}{block}Ok(())}}")
        library = f"--extern residuum={self.built}/libresiduum.rlib -L {self.built}/deps"
        yield from self.must_succeed(f"rustc --edition 2024 -A unused {library} block.rs && ./block")

    def faults(self, language: str, mark: str, block: str) -> Iterator[str]:
        match language, mark:
            case _, "not-run":
                yield from self.flags(block)
            case "console", "" | "own-data" | "varies":
                yield from self.console(block, compares=not mark)
            case "sh", "" | "own-data":
                yield from self.must_succeed(block)
            case "python", "":
                yield from self.python(block)
            case "rust", "":
                yield from self.rust(block)
            case "json" | "text" | "toml", "":
                pass
            case _:
                yield f"a block of `{language} {mark}` is not checked"


def main() -> None:
    residuum = Path(sys.argv[1]).resolve()
    pages = [Path(page).resolve() for page in sys.argv[2:]] or [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    faults = 0
    for path in pages:
        text, start = path.read_text(), time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            page = Page(residuum, Path(folder))
            for block in BLOCK.finditer(text):
                line = text.count("\n", 0, block.start()) + 1
                for fault in page.faults(block[1], block[2], block[3]):
                    print(f"{path.name}:{line}: {fault}", flush=True)
                    faults += 1
            os.chdir(ROOT)
        print(f"{path.name} took {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(f"{faults} examples differ from the manual" if faults else 0)


if __name__ == "__main__":
    main()
