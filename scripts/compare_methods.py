"""Runs editing, probes and autoencoders beside their Python peers, and prints what each side found.

Run it on an idle machine after `cargo build --release`, with a Python that has torch, transformers,
scikit-learn and sae-lens. DATA holds counterfact-10.json, wikitext-2-valid.txt, en_ewt-ud-dev.conllu
and en_ewt-ud-test.conllu.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from compare import BINARY, flat
from workloads import ROOT


def run(*command: object) -> Any:
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def ours(*arguments: object) -> Any:
    return run(BINARY, *arguments, "--json")


def peer(*arguments: object) -> Any:
    return run(sys.executable, ROOT / "scripts/method_peers.py", *arguments)


def edit(data: Path, scratch: Path) -> dict[str, Any]:
    facts, corpus = data / "counterfact-10.json", data / "wikitext-2-valid.txt"
    found = ours("edit", "--facts", facts, "--corpus", corpus, "--out", scratch / "edited")
    saved = peer("score", scratch / "edited", facts)
    if any(abs(found["after"][key] - value) > 1e-9 for key, value in saved.items()):
        sys.exit(f"transformers finds {saved} in the saved model, not {found['after']}")
    return {"residuum": found, "PyTorch": peer("edit", facts, corpus)}


def probe(data: Path, _: Path) -> dict[str, Any]:
    train, test = data / "en_ewt-ud-dev.conllu", data / "en_ewt-ud-test.conllu"
    found = ours("probe", "--bos", "--train", train, "--test", test, "--label", "upos")
    return {"residuum": found, "scikit-learn": peer("probe", train, test)}


def sae(data: Path, scratch: Path) -> dict[str, Any]:
    """Our time includes running the model over the corpus, and SAELens's does not."""
    from safetensors.numpy import load_file

    site, steps, rows, vectors = "blocks.8.hook_resid_pre", 200, scratch / "rows", scratch / "vectors"
    corpus = ["--corpus", data / "wikitext-2-valid.txt", "--max-tokens", 2048]
    ours("activations", *corpus, "--sites", site, "--out", rows)
    seconds = ours("sae", "train", *corpus, "--site", site, "--steps", steps, "--out", scratch / "sae")["seconds"]
    vectors.write_text(json.dumps(load_file(rows)[site][1:9].tolist()))
    own, theirs = (
        ours("sae", "encode", "--sae", scratch / "sae", "--input", vectors),
        peer("sae_encode", scratch / "sae", vectors),
    )
    gap = max(abs(a - b) for key in theirs for a, b in zip(flat(own[key]), flat(theirs[key]), strict=True))
    rates = {"residuum": steps * 1024 / seconds, "SAELens": steps * 1024 / peer("sae_train", rows, steps)["seconds"]}
    return {"tokens per second": rates, "largest difference in SAELens": gap}


def main() -> None:
    parts = {part.__name__: part for part in (edit, probe, sae)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    for name in args.parts:
        with tempfile.TemporaryDirectory() as scratch:
            print(name, json.dumps(parts[name](args.data, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
