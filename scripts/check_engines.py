"""Holds `residuum verify` to real engines: it must know their names, and call them sound.

    python scripts/check_engines.py RESIDUUM LLAMA_CPP_PREFIX

The prefix has llama.cpp's `include`, `lib` and `bin`. Python needs transformers and gguf.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf.scripts.gguf_new_metadata import MetadataDetails, copy_with_new_metadata
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM
from transformers.model_debugging_utils import model_addition_debugger_context

from dump import record
from peers.gguf_file import convert

ROOT = Path(__file__).resolve().parents[1]
COMMAND, PREFIX = (Path(argument).resolve() for argument in sys.argv[1:])
TOKENS = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5, 8]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SENTENCE = [2427, 5361, 284, 2322, 2422, 288, 260, 3658, 28, 2322, 3952, 253, 4322, 288]
# llama.cpp does not load our tiny OLMoE, whose heads share keys and values. It gives all layers of
# OLMo 3 one rotary base, and ours has two. The dense Qwen3.5 has tensors that are newer than CI's llama.cpp.
ARCHITECTURES = "gemma gemma2 gemma3 gpt2 gptneox llama mixtral olmo2 phi2 phi3 qwen2 qwen3 qwen3moe".split()
ARCHITECTURES += "smollm3 gpt-oss gemma4 gemma4-moe qwen35moe".split()


def run(*line: object) -> str:
    done = subprocess.run([str(word) for word in line], capture_output=True, text=True)
    assert done.returncode == 0 or done.stdout, done.stderr
    return done.stdout


def verify(model: Path, tokens: list[int], dump: Path, verdict: str = "sound") -> Any:
    ids = ",".join(map(str, tokens))
    found = json.loads(run(COMMAND, "verify", "--json", "--model", model, "--tokens", ids, "--against", dump))
    facts = [found[key] for key in ("precision", "verdict", "resolution", "first_divergence", "causes")]
    print(model.name, f"{len(found['sites'])} sites", *facts, sep=" | ", flush=True)
    assert found["verdict"] == verdict
    return found


def check_transformers(work: Path) -> None:
    for config in sorted(ROOT.glob("tests/reference/*/*/config.json")):
        folder = config.parent
        if folder.name.startswith("toy") or folder.name == "gpt2-zero-layer":
            continue
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        model.set_experts_implementation("eager")
        save_file(record(model, TOKENS), work / "hooked")
        assert len(verify(folder, TOKENS, work / "hooked")["sites"]) > 15

    folder = ROOT / "tests/reference/tiny/qwen3"
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with model_addition_debugger_context(model, str(work / "debugger"), do_prune_layers=False, use_repr=False):
        model(torch.tensor([TOKENS]))
    assert len(verify(folder, TOKENS, work / "debugger")["sites"]) > 15


def with_settings(file: Path, out: Path, settings: dict[str, Any]) -> Path:
    reader = gguf.GGUFReader(file)
    architecture = reader.fields["general.architecture"].contents()
    kinds = gguf.GGUFValueType
    types = {int: kinds.UINT32, float: kinds.FLOAT32, bool: kinds.BOOL, list: kinds.ARRAY}
    new = {f"{architecture}.{key}": MetadataDetails(types[type(value)], value) for key, value in settings.items()}
    copy_with_new_metadata(reader, gguf.GGUFWriter(out, architecture), new, [])
    return out


def check_llama_cpp(work: Path) -> None:
    libraries = [f"-L{PREFIX}/lib", f"-Wl,-rpath,{PREFIX}/lib", "-lllama", "-lggml", "-lggml-base"]
    flags = ["-std=c++17", "-Wall", "-Werror", f"-I{PREFIX}/include", *libraries]
    run("c++", ROOT / "scripts/llama_dump.cpp", "-o", work / "llama_dump", *flags)

    def dumped(file: Path, tokens: list[int]) -> Path:
        run(work / "llama_dump", file, ",".join(map(str, tokens)), file.with_suffix(".dump"))
        return file.with_suffix(".dump")

    for name in ARCHITECTURES:
        file = ROOT / f"tests/fixtures/gguf/{name}.gguf"
        # Without a tokenizer, llama.cpp needs to be told the size of the vocabulary.
        settings: dict[str, Any] = {"vocab_size": 11}
        tokens = TOKENS
        if name == "phi3":
            # llama.cpp ignores the window, and chooses the rotary factors by its context, not by the prompt.
            settings["rope.scaling.original_context_length"], tokens = 4096, TOKENS[:7]
        if name == "gpt-oss":
            # CI's llama.cpp always rounds the ends of YaRN's ramp.
            file = with_settings(file, work / "rounded.gguf", {"rope.scaling.yarn_truncate": True})
        if name == "qwen35moe":
            # The converter's sections are those of the published heads, which are wider.
            settings["rope.dimension_sections"] = [1, 1, 0, 0]
        dump = dumped(with_settings(file, work / f"{name}.gguf", settings), tokens)
        assert len(verify(file, tokens, dump)["sites"]) > 15

    whole = work / "BF16.gguf"
    convert(SMOLLM2, str(whole))
    verify(whole, SENTENCE, dumped(whole, SENTENCE))
    for kind in ("Q8_0", "Q4_K_M"):
        file = work / f"{kind}.gguf"
        run(PREFIX / "bin/llama-quantize", whole, file, kind)
        verify(file, SENTENCE, dumped(file, SENTENCE))
    broken = with_settings(file, work / "broken.gguf", {"rope.freq_base": 1e4})
    assert "base is 10000," in verify(file, SENTENCE, dumped(broken, SENTENCE), "wrong")["causes"][0]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        check_transformers(Path(work))
        check_llama_cpp(Path(work))
