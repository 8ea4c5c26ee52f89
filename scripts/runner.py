"""Runs the sides of a workload in turns, and prints how they compare. `compare.py` has the workloads."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent


class NotInstalled(Exception):
    """A peer needs a Python module that is not there."""


@dataclass(frozen=True)
class Timing:
    """One run of one side."""

    seconds: float
    # The JSON that it printed.
    output: Any = None
    # The operations or bytes of its work, if the sides are compared by their rates.
    work: float | None = None
    # The peak of its private memory.
    mib: float | None = None
    # Its CPU seconds, and the part of those that its first thread took.
    cpu: float = 0
    serial: float = 0


# Given our first side's run and a side's own, this says how their results compare.
Note = Callable[[Timing, Timing], str]


@dataclass(frozen=True)
class Side:
    """One way to do a workload."""

    run: Callable[[], Timing]
    note: Note | None = None


def require(holds: bool, note: str) -> str:
    """A note on results that must agree, since otherwise their times mean nothing."""
    if not holds:
        sys.exit(f"the sides disagree: {note}")
    return note


class Runner:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args = args
        self.scratch = scratch
        # A command that writes a folder is given this one. It is removed before each such run.
        self.out = scratch / "out"
        threads = {name: str(args.threads) for name in ("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS")}
        paths = filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")])
        self.env = os.environ | threads | {"PYTHONPATH": os.pathsep.join(paths)}
        if args.isa == "avx2":
            self.env |= {"ATEN_CPU_CAPABILITY": "avx2", "MKL_ENABLE_INSTRUCTIONS": "AVX2", "ONEDNN_MAX_CPU_ISA": "AVX2"}
        if not args.binary:
            subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
        self.binary: Path = (args.binary or ROOT / "target/release/residuum").resolve()

    def watch(self, *command: object, **env: str) -> Timing:
        """Runs a process, and samples its private memory every 5 ms. Its output is left as text."""
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            start, peak_kib = time.perf_counter(), 0
            process = subprocess.Popen(list(map(str, command)), cwd=ROOT, env=self.env | env, stdout=out, stderr=errors)
            about = Path(f"/proc/{process.pid}")
            # The process is reaped only afterwards, so that its entry in /proc can still be read.
            while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                sizes = re.findall(r"RssAnon:\s+(\d+)", (about / "status").read_text())
                peak_kib = max([peak_kib, *map(int, sizes)])
                time.sleep(0.005)
            seconds = time.perf_counter() - start
            serial = int((about / f"task/{process.pid}/schedstat").read_text().split()[0]) / 1e9
            _, process.returncode, usage = os.wait4(process.pid, 0)
            out.seek(0)
            errors.seek(0)
            if process.returncode != 0:
                sys.exit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
            return Timing(seconds, out.read(), mib=peak_kib / 1024, cpu=usage.ru_utime + usage.ru_stime, serial=serial)

    def command(
        self, *words: object, whole: bool = False, binary: Path | None = None, note: Note | None = None
    ) -> Side:
        """Our command. Its time is the `seconds` that it prints or, if `whole`, that of the process."""

        def run() -> Timing:
            if self.out in words:
                shutil.rmtree(self.out, ignore_errors=True)
            isa = ["--isa", self.args.isa] if self.args.isa else []
            timing = self.watch(binary or self.binary, *words, "--json", *isa)
            output = json.loads(timing.output)
            seconds = timing.seconds if whole else output.get("seconds", timing.seconds)
            return replace(timing, seconds=seconds, output=output)

        return Side(run, note)

    def benchmark(self, name: str, model: str | None = None, rate: str = "gflops", flags: Sequence[str] = ()) -> Side:
        """The median of one of `cargo bench`'s benchmarks. Its work is that of one of its summary's rates."""

        def run() -> Timing:
            with tempfile.TemporaryDirectory() as home:
                env = {"CRITERION_HOME": home, "RESIDUUM_BENCH_MODEL": model, "RESIDUUM_BENCH_ISA": self.args.isa}
                command = ["cargo", "bench", "--bench", "speed", "--", "--exact", name, *flags]
                self.watch(*command, **{key: value for key, value in env.items() if value})
                summary = next(Path(home).glob("summary.json"), None) or sys.exit(f"there is no benchmark {name}")
                found = json.loads(summary.read_text())["benchmarks"][name]
            return Timing(found["seconds"], work=found[rate] and found[rate] * found["seconds"] * 1e9)

        return Side(run)

    def python(self, job: str, *arguments: object, work: float | None = None, note: Note | None = None) -> Side:
        """A function of `peers/`, in a process of its own, where no other side's threads can slow it."""

        def run() -> Timing:
            timing = self.watch(sys.executable, "-m", "peers", job, json.dumps(arguments, default=str))
            output = json.loads(timing.output.splitlines()[-1])
            if "missing" in output:
                raise NotInstalled(f"not run: {output['missing']} is not installed")
            return replace(timing, seconds=output.get("seconds", timing.seconds), output=output, work=work)

        return Side(run, note)

    def wants(self, workload: str) -> bool:
        return re.search(self.args.only, workload) is not None

    def compare(
        self, workload: str, ours: dict[str, Side], others: dict[str, Side], unit: str = ""
    ) -> dict[str, Timing]:
        """Prints a table of each side's best round, with a column of ratios for each of ours.

        With a `unit` for a billion of their work, the sides are compared by their rates.
        """
        if not self.wants(workload):
            return {}
        without = self.args.without
        others = {name: side for name, side in others.items() if not (without and re.search(without, name))}
        best, notes = self.take_turns(workload, ours | others)

        def cost(name: str) -> float:
            timing = best[name]
            return timing.seconds / timing.work if unit and timing.work else timing.seconds

        def row(name: str) -> list[str]:
            if name not in best:
                return [name, *[""] * (len(header) - 2), notes[name]]
            rate = [f"{1e-9 / cost(name):.1f}"] if unit else []
            ratios = ["" if name in ours else f"{cost(name) / cost(own):.2f}" for own in columns]
            mib = best[name].mib
            return [name, describe(best[name].seconds), *rate, *ratios, f"{mib:,.0f}" if mib else "", notes[name]]

        columns = [own for own in ours if own in best and others]
        titles = [f"{own}, times as fast" for own in columns]
        header = [workload, "time", *([unit] if unit else []), *titles, "peak MiB", "results"]
        rows = [header, ["---"] * len(header), *map(row, ours | others)]
        print("", *(f"| {' | '.join(cells)} |" for cells in rows), sep="\n", flush=True)
        return best

    def take_turns(self, workload: str, sides: dict[str, Side]) -> tuple[dict[str, Timing], dict[str, str]]:
        """Each side's best run and its note. A round runs every side once, so a slow spell hits them all."""
        best: dict[str, Timing] = {}
        notes: dict[str, str] = {}
        first = next(iter(sides))
        for _ in range(self.args.rounds):
            for name, side in sides.items():
                try:
                    timing = side.run()
                    best[name] = min(best.get(name, timing), timing, key=lambda timing: timing.seconds)
                    print(f"{workload}, {name}: {describe(timing.seconds)}", file=sys.stderr)
                    if name not in notes:
                        notes[name] = side.note(best[first], timing) if side.note and first in best else ""
                except NotInstalled as reason:
                    notes[name] = str(reason)
        return best, notes


def describe(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1e3:.3g} ms"
