"""Chooses a GGUF type for each matrix from a sweep's map, within the size of another file.

    python scripts/choose_types.py MAP.json SAME_SIZE.gguf > types.txt

MAP.json is what `sweep --site weights --metric kl --json` gave for a file that is all Q4_0. The output is for
`llama-quantize --tensor-type-file`. It needs the package gguf.

It is an approximation: the tensors' divergences are taken to add up, and each further bit to quarter one.
"""

import json
import sys
from pathlib import Path

import gguf

MODULES = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "o": "attn_output"}
# Each type, with its bits for a weight beyond those of Q4_0. The second list needs rows of a multiple of 256.
PLAIN = {"Q4_0": 0, "Q5_0": 1, "Q8_0": 4}
K_QUANTS = {"Q4_K": 0, "Q5_K": 1, "Q6_K": 2, "Q8_0": 4}


def options(tensor: gguf.ReaderTensor, divergence: float) -> list[tuple[str, int, float]]:
    """Each type that a tensor can have, from the smallest, with its bytes and its expected divergence."""
    found = []
    for name, more_bits in (PLAIN if tensor.shape[0] % 256 else K_QUANTS).items():
        weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
        found.append((name, tensor.n_elements // weights * size, divergence / 4**more_bits))
    return found


def main(map_file: str, same_size: str) -> None:
    sweep = json.loads(Path(map_file).read_text())
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(same_size).tensors}
    left = {}
    for layer, row in zip(sweep["ticks"]["layer"], sweep["metric"], strict=True):
        for matrix, divergence in zip(sweep["ticks"]["tensor"], row, strict=True):
            name = f"blk.{layer}.{MODULES.get(matrix, f'ffn_{matrix}')}.weight"
            left[name] = options(tensors[name], divergence)
    spare = sum(tensors[name].n_bytes - own[0][1] for name, own in left.items())

    def cost(name: str) -> int:
        return left[name][1][1] - left[name][0][1]

    # The step up that removes the most divergence for each byte is taken, until no step fits.
    while affordable := [name for name, own in left.items() if len(own) > 1 and cost(name) <= spare]:
        best = max(affordable, key=lambda name: (left[name][0][2] - left[name][1][2]) / cost(name))
        spare -= cost(best)
        del left[best][0]
    for name, own in left.items():
        print(f"^{name}$={own[0][0]}".replace(".", r"\."))


if __name__ == "__main__":
    main(*sys.argv[1:])
