"""What both sides of the speed comparison are asked to do."""

from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Workload:
    """Patch each head of GPT-2 small from the corrupt prompt into the clean one."""

    file: str
    prompts: int
    at: str

    def lines(self) -> list[str]:
        """The task, repeated if it is shorter than the prompts that are wanted."""
        lines = (ROOT / "tasks" / self.file).read_text().splitlines()
        return [lines[index % len(lines)] for index in range(self.prompts)]


WORKLOADS = {
    "heads": Workload("bench-abc.jsonl", 8, "all"),
    "heads-swap": Workload("bench-swap.jsonl", 8, "all"),
    "heads-last": Workload("bench-abc.jsonl", 8, "last"),
    "heads-each": Workload("bench-abc.jsonl", 1, "each"),
}

# These mirror `benches/speed`.
LENGTHS = [14, 128, 1024]
HEIGHTS = [384, 1344]
SHAPES = {
    "gpt2-attn": (768, 768),
    "gpt2-up": (768, 3072),
    "gpt2-down": (3072, 768),
    "smollm2-up": (576, 1536),
    "smollm2-down": (1536, 576),
}
# The bytes of weights that one generated token reads: all but the table of positions.
WEIGHT_BYTES = {GPT2: 4 * 123_653_376, SMOLLM2: 2 * 134_515_008}
