"""llama.cpp, through the C interface of llama-cpp-python, with its default settings."""

import itertools
import os
import random

import llama_cpp

from . import Result, typical

# Each sequence has room for this many tokens after its prompt.
SPARE = 256


def quantize(source: str, file: str, kind: str) -> Result:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if status := llama_cpp.llama_model_quantize(source.encode(), f"{file}.part".encode(), options):
        raise RuntimeError(f"llama_model_quantize gave {status}")
    os.rename(f"{file}.part", file)
    return {}


class Sequences:
    def __init__(self, file: str, count: int, length: int, threads: int) -> None:
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(file.encode(), llama_cpp.llama_model_default_params())
        options = llama_cpp.llama_context_default_params()
        options.n_seq_max, options.n_threads, options.n_threads_batch = count, threads, threads
        options.n_ctx = options.n_batch = count * (length + SPARE)
        self.context = llama_cpp.llama_init_from_model(model, options)
        self.batch, self.count = llama_cpp.llama_batch_init(count * length, 0, 1), count
        self.end = 0

    def run(self, start: int, end: int) -> None:
        """Cuts every sequence at `start`, and runs it up to `end`, for the last position's logits."""
        # A recurrent state can only be cleared, so such a model's steps go on from where it is.
        memory = llama_cpp.llama_get_memory(self.context)
        if not all(llama_cpp.llama_memory_seq_rm(memory, sequence, start, -1) for sequence in range(self.count)):
            start, end = self.end, self.end + end - start
        self.end = end
        batch = self.batch
        batch.n_tokens = self.count * (end - start)
        for row, (sequence, position) in enumerate(itertools.product(range(self.count), range(start, end))):
            batch.token[row], batch.pos[row], batch.logits[row] = random.randrange(9999), position, position + 1 == end
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        llama_cpp.llama_synchronize(self.context)


def prompts(file: str, count: int, length: int, threads: int) -> Result:
    sequences = Sequences(file, count, length, threads)
    return typical(lambda: sequences.run(0, length))


def step(file: str, count: int, length: int, threads: int) -> Result:
    sequences = Sequences(file, count, length, threads)
    sequences.run(0, length)
    return typical(lambda: sequences.run(length, length + 1))
