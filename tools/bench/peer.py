"""Time llama.cpp on a GGUF through its Python package, by llama-bench's method.

    pip install llama-cpp-python    # compiles for this CPU, so AVX2 is on
    python -m tools.bench.peer MODEL.gguf pp512 tg128 [-t THREADS] [-r REPEATS]

A test is ppN (a prompt of N random tokens) or tgN (N decode steps, each waited for),
followed by any of: @dN (N tokens of context first), @bN (batch), @ubN (micro-batch,
512 by default), @sN (N sequences decoded together; the rate is their sum),
@cN (a context of N tokens instead of just enough).
One JSON line is printed for each test: the median and deviation of tokens per second.
"""

import argparse
import ctypes
import json
import random
import re
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp as lc

LOG_ERROR = 4


@dataclass
class Test:
    prompt: bool
    tokens: int
    depth: int
    batch: int
    ubatch: int
    sequences: int
    context: int

    @classmethod
    def parse(cls, text: str) -> "Test":
        given = {key: int(value) for key, value in re.findall(r"([a-z]+)(\d+)", text)}
        batch = given.get("b", 2048)
        return cls(
            prompt="pp" in given,
            tokens=given.get("pp") or given["tg"],
            depth=given.get("d", 0),
            batch=batch,
            ubatch=min(given.get("ub", 512), batch),
            sequences=given.get("s", 1),
            context=given.get("c", 0),
        )


class Run:
    """One context, sized for one test."""

    def __init__(self, model: ctypes.c_void_p, test: Test, threads: int) -> None:
        params = lc.llama_context_default_params()
        params.n_ctx = test.context or (test.tokens + test.depth + 255) // 256 * 256 * test.sequences
        params.n_batch, params.n_ubatch = test.batch, test.ubatch
        params.n_seq_max = test.sequences
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = False
        self.context = lc.llama_init_from_model(model, params)
        if not self.context:
            sys.exit("llama.cpp could not make a context")
        self.test = test
        self.filled: ctypes.Array[ctypes.c_uint8] | None = None
        self.vocabulary = lc.llama_vocab_n_tokens(lc.llama_model_get_vocab(model))

    def batch(self, slots: list[tuple[int, int, bool]]) -> lc.llama_batch:
        """Random tokens at the given (sequence, position, wants logits)."""
        batch = lc.llama_batch_init(len(slots), 0, 1)
        batch.n_tokens = len(slots)
        for i, (sequence, position, logits) in enumerate(slots):
            batch.token[i] = random.randrange(self.vocabulary)
            batch.pos[i], batch.logits[i] = position, logits
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        return batch

    def prompt(self, sequence: int, start: int, end: int) -> list[lc.llama_batch]:
        spans = [range(at, min(at + self.test.batch, end)) for at in range(start, end, self.test.batch)]
        return [self.batch([(sequence, p, p == span[-1]) for p in span]) for span in spans]

    def seconds(self, batches: list[lc.llama_batch], wait_each: bool) -> float:
        start = time.perf_counter()
        for batch in batches:
            if lc.llama_decode(self.context, batch):
                sys.exit("llama_decode failed")
            if wait_each:
                lc.llama_synchronize(self.context)
        lc.llama_synchronize(self.context)
        elapsed = time.perf_counter() - start
        for batch in batches:
            lc.llama_batch_free(batch)
        return elapsed

    def rewind(self) -> None:
        """Back to the test's depth, which is computed only once."""
        lc.llama_memory_clear(lc.llama_get_memory(self.context), False)
        if self.filled is not None:
            if not lc.llama_state_set_data(self.context, self.filled, len(self.filled)):
                sys.exit("llama.cpp could not restore its context")
        elif self.test.depth:
            for sequence in range(self.test.sequences):
                self.seconds(self.prompt(sequence, 0, self.test.depth), wait_each=False)
            self.filled = (ctypes.c_uint8 * lc.llama_state_get_size(self.context))()
            lc.llama_state_get_data(self.context, self.filled, len(self.filled))

    def rate(self) -> float:
        test = self.test
        start, end = test.depth, test.depth + test.tokens
        sequences = range(test.sequences)
        self.rewind()
        if test.prompt:
            return test.tokens / self.seconds(self.prompt(0, start, end), wait_each=False)
        steps = [self.batch([(s, p, True) for s in sequences]) for p in range(start, end)]
        return test.tokens * test.sequences / self.seconds(steps, wait_each=True)

    def logits_are_finite(self) -> bool:
        logits = lc.llama_get_logits_ith(self.context, -1)
        return all(abs(logits[i]) < float("inf") for i in range(0, self.vocabulary, 97))


def log_errors(level: int, text: bytes, _: ctypes.c_void_p) -> None:
    if level == LOG_ERROR:
        sys.stderr.write(text.decode(errors="replace"))


LOGGER = lc.llama_log_callback(log_errors)


def load(file: Path) -> Any:
    lc.llama_log_set(LOGGER, None)
    lc.llama_backend_init()
    params = lc.llama_model_default_params()
    params.n_gpu_layers = 999
    model = lc.llama_model_load_from_file(bytes(file), params)
    if not model:
        sys.exit(f"llama.cpp could not load {file}")
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("tests", nargs="+")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-r", "--repeats", type=int, default=5)
    args = parser.parse_args()

    model = load(args.model)
    for name in args.tests:
        run = Run(model, Test.parse(name), args.threads)
        run.rate()  # warm-up
        rates = [run.rate() for _ in range(args.repeats)]
        row = {
            "model": args.model.stem,
            "test": name,
            "tokens_per_s": round(statistics.median(rates), 1),
            "stddev": round(statistics.pstdev(rates), 1),
            "finite": run.logits_are_finite(),
        }
        print(json.dumps(row), flush=True)
        lc.llama_free(run.context)


if __name__ == "__main__":
    main()
