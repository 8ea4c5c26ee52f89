"""Times residuum beside the Python peers, and prints the tables of docs/performance.md.

Run it on an idle Linux machine, with a Python that has torch and transformer-lens. The two sides
take turns, each figure is the best of the rounds, and sweeps must agree to 1e-3.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from workloads import GPT2, HEIGHTS, LENGTHS, ROOT, SHAPES, SMOLLM2, WEIGHT_BYTES, WORKLOADS, Workload

BINARY = ROOT / "target/release/residuum"


class Best(defaultdict[str, float]):
    """The least value seen under each name."""

    def __init__(self) -> None:
        super().__init__(lambda: float("inf"))

    def note(self, values: dict[str, float], prefix: str = "") -> None:
        for name, value in values.items():
            self[prefix + name] = min(self[prefix + name], value)


def flat(nested: Any) -> list[float]:
    return [x for item in nested for x in flat(item)] if isinstance(nested, list) else [nested]


def work_of(folder: str) -> int:
    """The operations or bytes in one turn of a benchmark that has run, as criterion filed them."""
    about = json.loads((ROOT / "target/criterion" / folder / "new/benchmark.json").read_text())
    return sum(about["throughput"].values())


def table(header: str, rows: Iterable[str]) -> None:
    print(f"\n| {header} |", "|---" * (header.count("|") + 1) + "|", *(f"| {row} |" for row in rows), sep="\n")
    sys.stdout.flush()


class Comparison:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.rounds = args, range(args.rounds)
        threads = {name: str(args.threads) for name in ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")}
        self.env = os.environ | threads
        if args.isa == "avx2":
            self.env |= {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
        self.flags = ["--json", *(["--isa", args.isa] if args.isa else [])]
        # This builds the release binary too.
        self.run(["cargo", "bench", "--no-run"])
        self.isa = json.loads(self.run([BINARY, "logits", "--prompt", "Hello", *self.flags]))["isa"]

    def run(self, command: list[Any], **env: str) -> str:
        done = subprocess.run(command, cwd=ROOT, env=self.env | env, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{command} failed:\n{done.stderr}")
        return done.stdout

    def peer(self, job: str, subject: str) -> Any:
        return json.loads(self.run([sys.executable, ROOT / "scripts/peers.py", job, subject]).splitlines()[-1])

    def bench(self, pattern: str, model: str = GPT2) -> dict[str, float]:
        """Criterion's median seconds for each benchmark that matches."""
        command = ["cargo", "bench", "--", "--output-format", "bencher", pattern]
        found = re.findall(r"test (\S+) \.\.\. bench: +([\d,]+) ns", self.run(command, RESIDUUM_BENCH_MODEL=model))
        return {name: int(nanoseconds.replace(",", "")) / 1e9 for name, nanoseconds in found}

    def ours(self, workload: Workload, *flags: str) -> dict[str, Any]:
        """A sweep's JSON, with the whole process's time and its peak of private memory."""
        with tempfile.NamedTemporaryFile("w") as task, tempfile.TemporaryFile() as out:
            task.write("\n".join(workload.lines()))
            task.flush()
            command = [str(BINARY), "sweep", "--task", task.name, "--at", workload.at, *self.flags, *flags]
            start, private = time.perf_counter(), 0
            process = subprocess.Popen(command, stdout=out, env=self.env)
            while process.poll() is None:
                status = Path(f"/proc/{process.pid}/status").read_text()
                private = max([private, *map(int, re.findall(r"RssAnon:\s+(\d+)", status))])
                time.sleep(0.01)
            whole = time.perf_counter() - start
            out.seek(0)
            return json.load(out) | {"process": whole, "mib": private / 1024}

    def sweeps(self) -> None:
        best = Best()
        for turn in self.rounds:
            for name, workload in WORKLOADS.items():
                ours = self.ours(workload)
                best.note({"process": ours["process"], "seconds": ours["seconds"]}, f"{name} ")
                for peer in ["mkl", "onednn", "lens"][: 3 if turn < self.args.lens_rounds else 2]:
                    theirs = self.peer(peer, name)
                    gap = max(abs(a - b) for a, b in zip(flat(ours["metric"]), flat(theirs["metric"]), strict=True))
                    if not gap < 1e-3:
                        sys.exit(f"{peer} differs by {gap} on {name}")
                    best.note({peer: theirs["seconds"]}, f"{name} ")
                    print(f"{name}: {ours['seconds']:.2f} s, {peer} {theirs['seconds']:.2f} s", file=sys.stderr)

        def row(name: str) -> str:
            ours, whole, lens, mkl, onednn = (
                best[f"{name} {key}"] for key in ("seconds", "process", "lens", "mkl", "onednn")
            )
            slow, gain = (f"{lens:.1f} s", f"{lens / whole:.1f}×") if self.args.lens_rounds else ("not run", "")
            times = f"{ours:.2f} s | {whole:.2f} s | {slow} | {mkl:.2f} s | {onednn:.2f} s"
            return f"`{name}` | {times} | {gain} | {min(mkl, onednn) / ours:.2f}×"

        header = "workload | `seconds` | process | TransformerLens | by hand, MKL | by hand, oneDNN"
        table(f"{header} | process against TransformerLens | `seconds` against by hand", map(row, WORKLOADS))

    def passes(self) -> None:
        best, models = Best(), {GPT2: "GPT-2", SMOLLM2: "SmolLM2-135M"}
        for _ in self.rounds:
            for model in models:
                best.note(self.bench(f"(forward|generate)/.*/{self.isa}|bandwidth", model), f"{model} ")
                best.note(self.peer("forward", model), f"{model} torch ")
        cases = [
            (models[m], n, best[f"{m} forward/{n}/{self.isa}"], best[f"{m} torch {n}"]) for m in models for n in LENGTHS
        ]
        rows = (
            f"{m} | {n} | {ours * 1e3:.0f} ms | {torch * 1e3:.0f} ms | {torch / ours:.2f}×"
            for m, n, ours, torch in cases
        )
        table("model | tokens | residuum | PyTorch | ratio", rows)
        bandwidth = work_of("machine/bandwidth") / min(best[f"{model} machine/bandwidth"] for model in models)
        tokens = {m: best[f"{m} generate/token/{self.isa}"] for m in models}
        rates = [(models[m], seconds, WEIGHT_BYTES[m] / seconds) for m, seconds in tokens.items()]
        rows = (
            f"{m} | {seconds * 1e3:.1f} ms | {rate / 1e9:.1f} GB/s | {rate / bandwidth:.0%}"
            for m, seconds, rate in rates
        )
        table(f"model | one generated token | weights read | of the bandwidth, {bandwidth / 1e9:.1f} GB/s", rows)

    def matmul(self) -> None:
        best = Best()
        for _ in self.rounds:
            best.note(self.bench(f"peak/{self.isa}|matmul/.*/({self.isa}|gemm)"))
            best.note(self.peer("matmul", "onednn"), "onednn ")
        peak = work_of(f"machine/peak_{self.isa}") / best[f"machine/peak/{self.isa}"]
        heights = sorted({int(name.split("/")[2]) for name in best if name.startswith("matmul/")})

        def cell(shape: str, rows: int) -> str:
            work = 2 * rows * SHAPES[shape][0] * SHAPES[shape][1] / 1e9
            names = [f"matmul/{shape}/{rows}/{self.isa}", f"matmul/{shape}/{rows}/gemm", f"onednn {shape}/{rows}"]
            rates = [work / best[name] for name in names[: 3 if rows in HEIGHTS else 2]]
            share = f" ({rates[0] * 1e9 / peak:.0%})" if rows in HEIGHTS else ""
            return " / ".join(f"{rate:.{int(rate < 100)}f}" for rate in rates) + share

        print(f"\nGFLOP/s of residuum / gemm / oneDNN, and our share of the peak of {peak / 1e9:.0f}:")
        rows = (" | ".join([f"`{s}` {k}×{n}", *(cell(s, rows) for rows in heights)]) for s, (k, n) in SHAPES.items())
        table(" | ".join(["rows", *map(str, heights)]), rows)

    def scaling(self) -> None:
        best, last = Best(), {n: Workload("bench-abc.jsonl", n, "last") for n in (8, 80, 1280)}
        for _ in self.rounds:
            start = time.perf_counter()
            self.run(
                [
                    BINARY,
                    "logits",
                    "--prompt",
                    "When Mary and John went to the store, John gave a drink to",
                    *self.flags,
                ]
            )
            best.note({"start": time.perf_counter() - start, "lens": self.peer("load", "lens")["load_seconds"]})
            best.note({f"{n} prompts": self.ours(last[n])["seconds"] for n in (8, 80)})
            best.note({f"{n} threads": self.ours(WORKLOADS["heads"], "--threads", str(n))["seconds"] for n in (1, 2)})

        def ratio(slow: str, fast: str) -> str:
            return f"{best[fast]:.2f} s against {best[slow]:.2f} s: {best[slow] / best[fast]:.2f}×"

        memory = [self.ours(workload)["mib"] for workload in (WORKLOADS["heads"], last[8], last[80], last[1280])]
        rows = [
            f"process start to first answer, against TransformerLens's load | {ratio('lens', 'start')}",
            f"`heads-last` on 8 prompts, against 80 | {ratio('80 prompts', '8 prompts')}",
            f"`heads` on 2 threads, against 1 | {ratio('1 threads', '2 threads')}",
            f"peak `RssAnon` of `heads` | {memory[0]:.0f} MiB",
            "the same of `heads-last` on 8, 80 and 1,280 prompts | {:.0f}, {:.0f}, {:.0f} MiB".format(*memory[1:]),
        ]
        table("what | measured", rows)

    def plot(self) -> None:
        from matplotlib import pyplot

        times = self.bench("intervention")
        full, lines = times.pop("intervention/full"), defaultdict(list)
        for name, seconds in times.items():
            layer, position = map(int, re.findall(r"\d+", name))
            lines[layer].append((position, 100 * seconds / full))
        figure, axes = pyplot.subplots(figsize=(6.4, 3.6), layout="constrained")
        for layer, points in lines.items():
            axes.plot(*zip(*points, strict=True), marker="o", label=f"layer {layer}")
        axes.set(xlabel="position of the change, of 128 tokens", ylabel=f"% of a full pass ({full * 1e3:.0f} ms)")
        axes.set(title="Zeroing one head of GPT-2 small at one position", ylim=(0, 100))
        axes.legend()
        figure.savefig(ROOT / "docs/intervention-cost.png", dpi=110)


def main() -> None:
    parts: dict[str, Callable[[Comparison], None]] = {
        part.__name__: part
        for part in (Comparison.sweeps, Comparison.passes, Comparison.matmul, Comparison.scaling, Comparison.plot)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--lens-rounds", type=int, default=3, help="TransformerLens takes minutes a round")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--isa", help="force our back end, but for the plot; avx2 holds PyTorch to it too")
    args = parser.parse_args()
    comparison = Comparison(args)
    for name in args.parts:
        parts[name](comparison)


if __name__ == "__main__":
    main()
