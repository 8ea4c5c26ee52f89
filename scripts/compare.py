"""Times residuum beside its peers, and prints a table of times and ratios for each workload.

    python scripts/compare.py                       # the parts that need nothing more than the peers
    python scripts/compare.py sweeps --only swap --without TransformerLens

Run it on an idle Linux machine. The sides take turns, each figure is the best of the rounds, and
results that should be the same are checked to be. A peer that this Python lacks is listed as not run.

A workload is one call of `runner.compare`, with our sides and then the others. A side is our command,
one of `cargo bench`'s benchmarks, or a function of `peers/`.
"""

import argparse
import functools
import itertools
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

from peers import GPT2
from runner import ROOT, Note, NotInstalled, Runner, Side, Timing, require

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "When Mary and John went to the store, John gave a drink to"
IOI = ROOT / "tasks/ioi-8.jsonl"

# Each sweep of GPT-2's heads: its task, how many of those prompts it takes, and where it patches.
SWEEPS = {
    "heads": ("bench-abc", 8, "all"),
    "heads-swap": ("bench-swap", 8, "all"),
    "heads-last": ("bench-abc", 8, "last"),
    "heads-each": ("bench-abc", 1, "each"),
}
# The inputs and outputs of the products in `benches/speed/matmul.rs`.
SHAPES = {
    "gpt2-attn": (768, 768),
    "gpt2-up": (768, 3072),
    "gpt2-down": (3072, 768),
    "smollm2-up": (576, 1536),
    "smollm2-down": (1536, 576),
    "llama-up": (2048, 8192),
}


def flat(nested: Any) -> list[float]:
    return [x for item in nested for x in flat(item)] if isinstance(nested, list) else [nested]


def largest_gap(a: Any, b: Any) -> float:
    """The largest difference between two nested lists, which is infinite if either has a NaN."""
    return max(abs(x - y) if x == x and y == y else float("inf") for x, y in zip(flat(a), flat(b), strict=True))


def agrees_to(tolerance: float) -> Note:
    def note(ours: Timing, theirs: Timing) -> str:
        gap = largest_gap(ours.output["metric"], theirs.output["metric"])
        return require(gap < tolerance, f"differs by {gap:.0e}")

    return note


def effects(sweep: Timing) -> list[float]:
    return [abs(figure - sweep.output["baseline"]) for figure in flat(sweep.output["metric"])]


def error(exact: Timing, rough: Timing) -> str:
    share = largest_gap(exact.output["metric"], rough.output["metric"]) / max(effects(exact))
    return f"off by {share:.2%} of the largest effect"


def top_20_found(exact: Timing, top: Timing) -> str:
    cells = sorted(zip(effects(exact), flat(top.output["measured"]), strict=True), reverse=True)
    return f"measured {sum(is_measured for _, is_measured in cells[:20])} of the true top 20"


def task(runner: Runner, name: str, prompts: int) -> Path:
    """The start of one of `tasks/`, which is repeated if it is too short."""
    lines = (ROOT / f"tasks/{name}.jsonl").read_text().splitlines(keepends=True)
    path = runner.scratch / f"{name}-{prompts}.jsonl"
    path.write_text("".join(lines[index % len(lines)] for index in range(prompts)))
    return path


def sweeps(runner: Runner) -> None:
    """GPT-2's heads, against PyTorch written by hand and against TransformerLens."""
    for name, (file, prompts, at) in SWEEPS.items():
        path = task(runner, file, prompts)
        sweep = functools.partial(runner.command, "sweep", "--task", path, "--at", at)
        by_hand = functools.partial(runner.python, "gpt2_sweeps.by_hand", path, at)
        ours = {"exact": sweep(), "`--fast`": sweep("--fast", note=error)}
        ours |= {f"`--int8 {kernel}`": sweep("--fast", "--int8", kernel, note=error) for kernel in runner.args.int8}
        others = {
            "by hand, MKL": by_hand("MKL", "float32", note=agrees_to(1e-3)),
            "by hand, oneDNN": by_hand("oneDNN", "float32", note=agrees_to(1e-3)),
            "by hand, oneDNN in `bf16`": by_hand("oneDNN", "bfloat16", note=error),
        }
        if before := runner.args.before:
            others["the earlier build"] = sweep(binary=before.resolve(), note=agrees_to(1e-3))
            others["the earlier build, `--fast`"] = sweep("--fast", binary=before.resolve(), note=error)
        runner.compare(name, ours, others)

        ours = {"exact": sweep(whole=True), "`--fast`": sweep("--fast", whole=True)}
        if name == "heads":
            ours["`--fast --top 20`"] = sweep("--fast", "--top", 20, whole=True, note=top_20_found)
        lens = runner.python("gpt2_sweeps.with_lens", path, at, note=agrees_to(1e-3))
        runner.compare(f"{name}, our whole process", ours, {"TransformerLens": lens})


def fast(runner: Runner) -> None:
    """`--fast` against our own exact sweep, as whole processes, where it gains most and least."""
    long = runner.scratch / "long.jsonl"
    pair = json.loads(IOI.read_text().splitlines()[0])
    filler = " ".join(f"On day {day} it rained, and the {day * 7} shops stayed shut." for day in range(64))
    long.write_text(json.dumps(pair | {key: f"{filler} {pair[key]}" for key in ("clean", "corrupt")}))
    large, medium = (["--model", SMOLLM2.replace("135M", size)] for size in ("1.7B", "360M"))
    workloads: dict[str, list[object]] = {
        "1.7B, two pairs": [*large, "--task", task(runner, "ioi-8", 2)],
        "1.7B, two pairs, the last position": [*large, "--task", task(runner, "ioi-8", 2), "--at", "last"],
        "360M, each position": [*medium, "--task", task(runner, "bench-abc", 8), "--at", "each"],
        "GPT-2, 128 pairs": ["--task", "@ioi:128"],
        "GPT-2, zero ablation": ["--task", IOI, "--with", "zero"],
        "GPT-2, KL": ["--task", IOI, "--metric", "kl"],
        "GPT-2, KL at the last position": ["--task", IOI, "--metric", "kl", "--at", "last"],
        "GPT-2, loss": ["--task", IOI, "--metric", "loss"],
        "GPT-2, a long prompt": ["--task", long, "--with", "zero", "--layers", "9..12"],
        "GPT-2, a long pair": ["--task", long],
    }
    for name, flags in workloads.items():
        sweep = functools.partial(runner.command, "sweep", *flags, whole=True)
        runner.compare(name, {"exact": sweep(), "`--fast`": sweep("--fast", note=error)}, {})


def scaling(runner: Runner) -> None:
    """The start-up, and how time and memory grow with the prompts and the threads."""

    def sweep(prompts: int, at: str, *flags: object, note: Note | None = None) -> Side:
        return runner.command("sweep", "--task", task(runner, "bench-abc", prompts), "--at", at, *flags, note=note)

    def serial_share(start_up: Timing, long: Timing) -> str:
        # The first thread is not one of the pool's, so all that it does is serial.
        without = (long.serial - start_up.serial) / long.cpu
        return f"{long.serial / long.cpu:.2%} of the CPU time is serial, and {without:.2%} without the start-up"

    first_answer = runner.command("logits", "--prompt", PROMPT, whole=True)
    load = runner.python("gpt2_sweeps.start_of_lens")
    runner.compare("start-up", {"our first answer": first_answer}, {"TransformerLens's load": load})
    longer = {f"{prompts:,} prompts": sweep(prompts, "last") for prompts in (80, 1280)}
    runner.compare("heads-last, by prompts", {"8 prompts": sweep(8, "last")}, longer)
    one, all_ = (sweep(8, "all", "--threads", threads) for threads in (1, runner.args.threads))
    runner.compare("heads, by threads", {f"{runner.args.threads} threads": all_}, {"one thread": one})
    # A sweep of one prompt's last token is little but the start of the process.
    sides = {"the start-up": sweep(1, "last"), "32 prompts, `--fast`": sweep(32, "all", "--fast", note=serial_share)}
    runner.compare("the serial share", sides, {})


def passes(runner: Runner) -> None:
    """Forward passes against PyTorch's, and a generated token against the memory's bandwidth."""
    for model in (GPT2, SMOLLM2):
        for length in (14, 128, 1024):
            ours = {"residuum": runner.benchmark(f"forward/{length}", model)}
            runner.compare(
                f"{model}, {length} tokens", ours, {"PyTorch": runner.python("passes.forward", model, length)}
            )
        ours = {"residuum": runner.benchmark("generate/token", model, "gbs")}
        bandwidth = {"reading alone": runner.benchmark("machine/bandwidth", rate="gbs")}
        runner.compare(f"{model}, a generated token", ours, bandwidth, unit="GB/s")


def llama(runner: Runner) -> None:
    """Prompts and steps against llama.cpp's, on the same weights. It needs llama-cpp-python and gguf."""
    folder = runner.args.checkpoints or runner.scratch
    for size, kind, batches in [
        ("135M", "BF16", [(1, 2000), (20, 40)]),
        ("1.7B", "BF16", [(1, 128), (20, 40)]),
        ("1.7B", "Q8_0", [(1, 512)]),
        ("1.7B", "Q4_K_M", [(1, 512)]),
    ]:
        name, whole, file = SMOLLM2.replace("135M", size), folder / f"{size}-BF16.gguf", folder / f"{size}-{kind}.gguf"
        model = name if file == whole else str(file.resolve())
        for (sequences, length), part in itertools.product(batches, ("prompts", "step")):
            if not runner.wants(workload := f"{size} in {kind}, {sequences} × {length}, {part}"):
                continue
            if not whole.exists():
                runner.python("gguf_file.convert", name, whole).run()
            if not file.exists():
                runner.python("gguf_engine.quantize", whole, file, kind).run()
            flags = ["--quick"] if part == "prompts" else []
            ours = runner.benchmark(f"llama/{part}/{sequences}x{length}", model, flags=flags)
            theirs = runner.python(f"gguf_engine.{part}", file, sequences, length, runner.args.threads)
            runner.compare(workload, {"residuum": ours}, {"llama.cpp": theirs})


def families(runner: Runner) -> None:
    """The same in the shapes of the newer families, on random weights. It needs --llama-cpp as well."""
    source = runner.args.llama_cpp or sys.exit("this part needs --llama-cpp")
    names = ["Qwen3.5-0.8B", "Gemma-4-E2B", "SmolLM3-3B", "OLMo-3-7B", "gpt-oss-20b"]
    for name, part in itertools.product(names, ("prompts", "step")):
        folder = (runner.args.checkpoints or runner.scratch).resolve() / name
        if not runner.wants(workload := f"{name}, 1 × 512, {part}"):
            continue
        if not Path(file := f"{folder}.gguf").exists():
            runner.python("families.write", name, folder, source.resolve()).run()
        ours = runner.benchmark(f"llama/{part}/1x512", str(folder), flags=["--quick"] if part == "prompts" else [])
        theirs = runner.python(f"gguf_engine.{part}", file, 1, 512, runner.args.threads)
        runner.compare(workload, {"residuum": ours}, {"llama.cpp": theirs})


def matmul(runner: Runner) -> None:
    """The matrix product against the `gemm` crate, and tall ones against oneDNN and the peak."""
    for shape, (inputs, outputs) in SHAPES.items():
        for rows in (1, 2, 4, 14, 96, 384, 1344):
            others = {"gemm": runner.benchmark(f"matmul/{shape}/{rows}/gemm")}
            if rows >= 384:
                work = 2 * rows * inputs * outputs
                others["oneDNN"] = runner.python("passes.matmul", rows, inputs, outputs, work=work)
                others["the peak"] = runner.benchmark("machine/peak")
            ours = {"residuum": runner.benchmark(f"matmul/{shape}/{rows}")}
            runner.compare(f"{shape}, {rows} rows", ours, others, unit="GFLOP/s")


def neurons(runner: Runner) -> None:
    """A sweep of GPT-2's neurons against the exact one of its heads."""
    sweep = functools.partial(runner.command, "sweep", "--task", IOI, whole=True)
    top = sweep("--site", "neuron", "--top", 50, note=lambda own, _: f"measured {sum(flat(own.output['measured']))}")
    runner.compare("neurons, our whole process", {"`--top 50`": top}, {"the heads, exact": sweep()})


def python(runner: Runner) -> None:
    """The Python package against the command and TransformerLens."""

    def beside_lens(workload: str, job: str, *arguments: object, note: Note | None = None) -> None:
        lens = runner.python(job, "TransformerLens", *arguments, note=note)
        runner.compare(workload, {"residuum": runner.python(job, "residuum", *arguments)}, {"TransformerLens": lens})

    beside_lens("from `import` to the first logits", "hooks.first_logits", PROMPT)
    for fast in (False, True):
        command = runner.command("sweep", "--task", IOI, *(["--fast"] if fast else []))
        package = runner.python("hooks.sweep", IOI, fast)
        runner.compare(f"`sweep`, `fast={fast}`", {"Python": package}, {"the command": command})
    for prompts, length in [(1, 14), (8, 14), (1, 256)]:
        beside_lens(f"`run_with_cache`, {prompts} × {length} tokens", "hooks.run_with_cache", prompts, length)
    for name, columns in {"the same prompts": ["clean"], "other prompts each time": ["clean", "corrupt"]}.items():
        workload, pairs = f"12 calls of `run_with_hooks`, on {name}", task(runner, "bench-abc", 8)
        beside_lens(workload, "hooks.run_with_hooks", pairs, columns, note=agrees_to(1e-2))


def same_graph(ours: Timing, theirs: Timing) -> str:
    graphs = [ours.output, theirs.output]
    own_nodes, their_nodes = ({node["node_id"] for node in graph["nodes"]} for graph in graphs)
    own, their = ({(link["source"], link["target"]): link["weight"] for link in graph["links"]} for graph in graphs)
    shared_nodes, shared_links = len(own_nodes & their_nodes) / len(own_nodes | their_nodes), own.keys() & their.keys()
    link_gap = largest_gap(*([links[pair] for pair in shared_links] for links in (own, their)))
    score_gap = largest_gap(*([graph["replacement"], graph["completeness"]] for graph in graphs))
    note = (
        f"{shared_nodes:.2%} of the nodes and {len(shared_links):,} of {len(own | their):,} links are shared; "
        f"a link differs by {link_gap:.0e}, and a score by {score_gap:.0e}"
    )
    return require(shared_nodes >= 0.98 and link_gap < 1e-3 and score_gap < 0.002, note)


def graph(runner: Runner) -> None:
    """An attribution graph against circuit-tracer's. That needs a Python environment of its own."""
    prompt, transcoders = "The Eiffel Tower stands in the city of", tempfile.mkdtemp(dir=runner.scratch)
    runner.python("graphs.write_stand_ins", transcoders).run()
    ours = runner.command("graph", "--transcoders", transcoders, "--prompt", prompt, whole=True)
    theirs = runner.python("graphs.graph", transcoders, prompt, note=same_graph)
    runner.compare("graph, our whole process", {"residuum": ours}, {"circuit-tracer": theirs})


def mib(runner: Runner) -> None:
    """Scoring and judging GPT-2's edges against EAP-IG and MIB. It needs their code, on the CPU."""
    pairs, scores = runner.scratch / "flipped.jsonl", runner.scratch / "importances.json"
    runner.command("task", "ioi-flip", "--count", 40, "--seed", 1, "--out", pairs).run()
    discover = functools.partial(runner.command, "discover", "--task", pairs, "--bos", "--mib", "--holdout", 0.5)
    found = discover("--eap", scores).run().output

    def areas(_: Timing, own: Timing) -> str:
        return f"CPR {own.output['cpr']:.3f}, CMD {own.output['cmd']:.4f}"

    def same_curves(_: Timing, theirs: Timing) -> str:
        curves = [[point[key]["mean"] for point in found["curve"]] for key in ("faithfulness", "signed")]
        gap = largest_gap(
            [curves, found["cpr"], found["cmd"]], [theirs.output[key] for key in ("curves", "cpr", "cmd")]
        )
        return require(gap < 1e-3, f"differs by {gap:.0e}")

    theirs = functools.partial(runner.python, "circuits.benchmark", pairs, found["held_out"])
    others = {"EAP-IG and MIB": theirs(None, note=areas), "MIB alone, on our scores": theirs(scores, note=same_curves)}
    runner.compare("mib, our whole process", {"residuum": discover(whole=True, note=areas)}, others)


def jacobian(runner: Runner) -> None:
    """Fitting a Jacobian lens to GPT-2 on one sequence, against TransformerLens."""
    text, corpus, out = " ".join([PROMPT + " Mary."] * 9), runner.scratch / "one.txt", runner.scratch / "lens"
    corpus.write_text(text)

    def same_matrices(_: Timing, theirs: Timing) -> str:
        return require(theirs.output["gap"] < 1e-4, f"differs by {theirs.output['gap']:.0e}")

    for length in (48, 128):
        cutting = ["--bos", "--context", length, "--max-tokens", length - 1]
        ours = {"residuum": runner.command("jacobian", "--corpus", corpus, *cutting, "--out", out)}
        fit = functools.partial(runner.python, "jacobian.fit", note=same_matrices)
        others = {f"TransformerLens, {name}": fit(name, text, length, out) for name in ("MKL", "oneDNN")}
        runner.compare(f"jacobian, {length} tokens", ours, others)


def methods(runner: Runner) -> None:
    """`edit`, `probe` and `sae train` against PyTorch, scikit-learn and SAELens. It needs --data."""
    data = (runner.args.data or sys.exit("`methods` needs --data")).resolve()
    facts, corpus = data / "counterfact-10.json", data / "wikitext-2-valid.txt"
    train, test = data / "en_ewt-ud-dev.conllu", data / "en_ewt-ud-test.conllu"
    site, steps, rows = "blocks.8.hook_resid_pre", 200, runner.scratch / "rows"

    def scores(_: Timing, own: Timing) -> str:
        return ", ".join(f"{key} {own.output['after'][key]:.2f}" for key in ("efficacy", "paraphrase", "neighborhood"))

    def scores_of_saved_model(first: Timing, own: Timing) -> str:
        found = runner.python("methods.score", runner.out, facts).run().output
        gap = largest_gap(list(found.values()), [own.output["after"][key] for key in found])
        return require(gap < 1e-9, f"{scores(first, own)}; transformers differs by {gap:g} on the saved model")

    def accuracy(_: Timing, own: Timing) -> str:
        return f"the best accuracy is {max(flat(own.output['accuracy'])):.3f}"

    def read_by_sae_lens(*_: Timing) -> str:
        theirs, vectors = (
            runner.python("methods.sae_encode", runner.out, rows, site).run().output,
            runner.out / "x.json",
        )
        vectors.write_text(json.dumps(theirs.pop("input")))
        own = runner.command("sae", "encode", f"--sae={runner.out}", "--input", vectors).run().output
        return f"SAELens differs by {max(largest_gap(own[key], theirs[key]) for key in theirs):.0e} on the saved one"

    ours = runner.command("edit", "--facts", facts, "--corpus", corpus, "--out", runner.out, note=scores_of_saved_model)
    runner.compare("edit", {"residuum": ours}, {"PyTorch": runner.python("methods.edit", facts, corpus, note=scores)})

    ours = runner.command("probe", "--bos", "--train", train, "--test", test, "--label", "upos", note=accuracy)
    theirs = runner.python("methods.probe", train, test, note=accuracy)
    runner.compare("probe", {"residuum": ours}, {"scikit-learn": theirs})

    # Our time includes running the model over the corpus, and SAELens's does not.
    text = ["--corpus", corpus, "--max-tokens", 2048]
    runner.command("activations", *text, "--sites", site, "--out", rows).run()
    training = ["sae", "train", *text, "--site", site, "--steps", steps, "--out", runner.out]
    ours, theirs = (
        runner.command(*training, note=read_by_sae_lens),
        runner.python("methods.sae_train", rows, site, steps),
    )
    runner.compare(f"sae train, {steps} steps", {"residuum": ours}, {"SAELens": theirs})


def random_checkpoint(runner: Runner, shape: str, *flags: object) -> Path:
    """Random weights with GPT-2's tokenizer, whose ids are a part of their vocabulary."""
    from huggingface_hub import hf_hub_download

    folder = (runner.args.checkpoints or sys.exit("this part needs --checkpoints")).resolve() / shape
    if not (folder / "config.json").exists():
        script, tokenizer = ROOT / "scripts/random_checkpoint.py", hf_hub_download(GPT2, "tokenizer.json")
        runner.watch(sys.executable, script, shape, folder, "--tokenizer", tokenizer, *flags)
    return folder


def random_pair(length: int, seed: int = 0) -> dict[str, list[int]]:
    clean, corrupt = (random.Random(2 * seed + side).choices(range(50_000), k=length) for side in (0, 1))
    return {"clean": clean, "corrupt": corrupt, "answer": [1], "foil": [2]}


def random_task(runner: Runner, length: int, prompts: int = 1) -> Path:
    path = runner.scratch / f"{prompts}-prompts-of-{length}.jsonl"
    path.write_text("".join(json.dumps(random_pair(length, seed)) + "\n" for seed in range(prompts)))
    return path


def sizes(runner: Runner) -> None:
    """Passes and a sweep at 1.2B and 8B parameters against PyTorch. It needs --checkpoints and 24 GiB."""
    # At 8B, PyTorch's weights would not fit in f32.
    for shape, dtype in {"llama-3.2-1b": "float32", "llama-3-8b": "bfloat16"}.items():
        workloads = {length: f"{shape}, forward pass of {length} tokens, our whole process" for length in (14, 128)}
        sweep = f"{shape}, sweep of 14 tokens, our whole process"
        if not any(map(runner.wants, [*workloads.values(), sweep])):
            continue
        model = random_checkpoint(runner, shape)
        # This brings the weights into the page cache.
        runner.command("logits", "--model", model, "--tokens", 0).run()
        for length, workload in workloads.items():
            tokens = random_pair(length)["clean"]
            ours = runner.command("logits", "--model", model, "--tokens", ",".join(map(str, tokens)), whole=True)
            runner.compare(
                workload, {"residuum": ours}, {"PyTorch": runner.python("llama.forward", model, dtype, tokens)}
            )
        ours = runner.command("sweep", "--model", model, "--task", random_task(runner, 14), "--at", "last", whole=True)
        theirs = runner.python("llama.sweep", model, dtype, random_pair(14), note=agrees_to(1e-3))
        runner.compare(sweep, {"residuum": ours}, {"PyTorch, by hand": theirs})


def memory(runner: Runner) -> None:
    """The peak memory of large jobs. It needs --checkpoints."""
    small, large = random_checkpoint(runner, "llama-3.2-1b"), random_checkpoint(runner, "llama-3-8b")
    wide = random_checkpoint(runner, "qwen2-7b", "--layers", 2)
    corpus = runner.scratch / "corpus.txt"
    corpus.write_text("".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
    estimate = ["sweep", "--task", random_task(runner, 600), "--estimate", "--memory=768M"]
    edit = ["edit", "--prompt", "{} lies in", "--subject", "Paris", "--target", "Italy", "--layers", 0, "--steps", 2]
    edit += ["--corpus", corpus, "--max-tokens", 1024, "--cache", runner.out, "--memory=2G"]
    share = [
        "sweep",
        "--task",
        random_task(runner, 14, prompts=9),
        "--shard",
        "0/171",
        "--out",
        runner.scratch / "share",
    ]
    sides = {
        "an estimate on 600 tokens": runner.command(*estimate, "--model", small),
        "composition into one head": runner.command("compose", "--head", "15.0", "--model", small),
        "an edit of 18,944 neurons": runner.command(*edit, "--model", wide),
        "a share of a head sweep": runner.command(*share, "--model", large),
    }
    runner.compare("memory", sides, {})


def plot(runner: Runner) -> None:
    """Draws docs/intervention-cost.png, on the widest back end whatever --isa is."""
    from matplotlib import pyplot

    layers, positions = (0, 3, 6, 9, 11), (0, 32, 64, 96, 127)
    names = {layer: [f"depth-{layer}/position-{position}" for position in positions] for layer in layers}
    sides = {name: runner.benchmark(f"intervention/{name}", GPT2) for line in names.values() for name in line}
    best = runner.compare("one intervention", {"a full pass": runner.benchmark("intervention/full", GPT2)}, sides)
    if len(best) <= len(sides):
        sys.exit("the plot needs every side, so leave out --only and --without")
    full = best["a full pass"].seconds
    figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
    for layer, line in names.items():
        axes.plot(positions, [100 * best[name].seconds / full for name in line], marker="o", label=f"layer {layer}")
    axes.set(xlabel="position of the change, of 128 tokens", ylabel=f"% of a full pass ({full * 1e3:.0f} ms)")
    axes.set(title="Zeroing one head of GPT-2 small at one position", ylim=(0, 100))
    axes.legend()
    figure.savefig(ROOT / "docs/intervention-cost.png", dpi=110)


USUAL = [sweeps, fast, scaling, passes, matmul, neurons, python]
PARTS = {part.__name__: part for part in [*USUAL, llama, families, graph, mib, jacobian, methods, sizes, memory, plot]}


def main() -> None:
    listing = "parts:\n" + "\n".join(f"  {name:8} {part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    usual = [part.__name__ for part in USUAL]
    parser.add_argument("parts", nargs="*", default=usual, metavar="PART", help=f"by default {', '.join(usual)}")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the workloads whose names match")
    parser.add_argument("--without", metavar="REGEX", help="leave out the peers whose names match")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--isa", help="force the back end of the command and the benchmarks; avx2 holds PyTorch to it")
    parser.add_argument("--int8", nargs="+", default=[], metavar="KERNEL", help="time --fast on these kernels too")
    parser.add_argument("--binary", type=Path, help="the command to time, in place of a new release build")
    parser.add_argument("--before", type=Path, metavar="BINARY", help="time the sweeps of an earlier build too")
    parser.add_argument("--checkpoints", type=Path, metavar="FOLDER", help="where to keep large files of weights")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="llama.cpp's source, for its converter")
    files = "counterfact-10.json, wikitext-2-valid.txt and en_ewt-ud-{dev,test}.conllu"
    parser.add_argument("--data", type=Path, metavar="FOLDER", help=f"it holds {files}")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; the parts are {', '.join(PARTS)}")
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(args, Path(scratch))
        for name in args.parts:
            try:
                PARTS[name](runner)
            except NotInstalled as reason:
                sys.exit(f"{name} is {reason}")


if __name__ == "__main__":
    main()
