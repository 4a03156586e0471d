"""Time `dacapo embed` beside its peers, in one run, on the same texts of mixed lengths.

    python -m tools.bench.embeddings target/release/dacapo --llama-cpp DIR --onnx Xenova/all-MiniLM-L6-v2

Each time includes tokenizing, and leaves out loading. The peers sort the texts by length, and get the best of several
batch sizes. Needs torch and sentence-transformers, and for --onnx onnxruntime. On a GPU, sentence-transformers runs in f16.
"""

from __future__ import annotations

import argparse
import os
import random
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import sentence_transformers
import torch
import transformers

from tools.lib.commands import run
from tools.lib.paths import TESTDATA

# Batch sizes are chosen on this many texts.
SAMPLE = 400
Embed = Callable[[list[str], int], Any]


def make_texts(count: int) -> list[str]:
    """Runs of 3 to 160 words, most of them short, like a mix of queries, sentences and passages."""
    words, rng = (TESTDATA / "perplexity.txt").read_text(encoding="utf-8").split(), random.Random(0)
    lengths = [min(160, 3 + int(rng.lognormvariate(3.1, 1.0))) for _ in range(count)]
    return [
        " ".join(words[(start := rng.randrange(len(words) - length)) : start + length]) for length in lengths
    ]


def best_seconds(embed: Embed, texts: list[str], batches: list[int]) -> float:
    def seconds(some: list[str], batch: int) -> float:
        started = time.perf_counter()
        embed(some, batch)
        return time.perf_counter() - started

    # Each batch then holds texts of like lengths, as in the whole list.
    ordered = sorted(texts, key=len)
    sample = ordered[len(texts) // 2 :][: max(SAMPLE, 2 * max(batches))]
    embed(sample, batches[0])
    return seconds(texts, min(batches, key=lambda batch: seconds(sample, batch)))


def onnx_embedder(name: str, tokenizer: Any, threads: int) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(name, "onnx/model.onnx"), options)

    def embed(texts: list[str], batch: int) -> Any:
        ordered, means = sorted(texts, key=len), []
        for start in range(0, len(texts), batch):
            inputs = dict(tokenizer(ordered[start : start + batch], padding=True, return_tensors="np"))
            mask = inputs["attention_mask"].astype(np.float32)
            means.append((mask[:, None] @ session.run(None, inputs)[0])[:, 0] / mask.sum(1, keepdims=True))
        return np.concatenate(means)

    return embed


def llama_seconds(folder: Path, model: Path, texts: Path, threads: int) -> float:
    """Its whole run at the best batch size, less that of a run with one word. It prints no vectors."""
    command = [
        folder / "llama-embedding",
        "-m",
        model,
        "-t",
        threads,
        "--no-escape",
        "--embd-output-format",
        "none",
    ]

    def seconds(*flags: Any) -> float:
        started = time.perf_counter()
        run(*command, *flags)
        return time.perf_counter() - started

    sample = texts.with_name("sample.txt")
    sample.write_text("\n".join(texts.read_text(encoding="utf-8").split("\n")[:SAMPLE]), encoding="utf-8")
    choices = [("-b", batch, "-fa", flash) for batch in (256, 512) for flash in ("on", "off")]
    flags = min(choices, key=lambda flags: seconds("-f", sample, *flags))
    return seconds("-f", texts, *flags) - seconds("-p", "word", *flags)


def write_bert_base(tokenizer: str, folder: Path) -> str:
    """A model of that shape with random weights, which pools by the mean."""
    transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)
    transformers.AutoModel.from_config(transformers.BertConfig()).save_pretrained(folder)
    sentence_transformers.SentenceTransformer(str(folder), device="cpu").save(str(folder))
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dacapo", type=Path, help="the dacapo binary")
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name, or a folder"
    )
    parser.add_argument("--bert-base", action="store_true", help="take only the tokenizer from --model")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--texts", type=int, default=10_000)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--onnx", metavar="NAME", help="a repository with the same model as onnx/model.onnx")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="the folder of llama.cpp's tools")
    args = parser.parse_args()
    texts, on_gpu = make_texts(args.texts), args.device == "cuda"

    def show(engine: str, seconds: float) -> None:
        print(f"{engine:28} {seconds:8.2f} s {len(texts) / seconds:9.0f} texts/s", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        file, out = Path(scratch) / "texts.txt", Path(scratch) / "out.npy"
        file.write_text("\n".join(texts), encoding="utf-8")
        if args.bert_base:
            args.model = write_bert_base(args.model, Path(scratch) / "bert")
        for kind in ("f16", "q8_0"):
            model = Path(scratch) / f"{kind}.gguf"
            run(args.dacapo, "convert", args.model, "-o", model, "--outtype", kind)
            flags = ["-f", file, "-o", out, "--device", args.device, "-t", args.threads]
            # A GPU's first run compiles its kernels.
            reports = [run(args.dacapo, "embed", "-m", model, *flags).stderr for _ in range(1 + on_gpu)]
            tokens, seconds = re.findall(r"of (\d+) tokens in ([\d.]+) s", reports[-1])[0]
            show(f"dacapo {kind}", float(seconds))
        if args.llama_cpp:
            show("llama.cpp q8_0", llama_seconds(args.llama_cpp, model, file, args.threads))
        peer = sentence_transformers.SentenceTransformer(args.model, device=args.device)

    torch.set_num_threads(args.threads)
    peer = peer.half() if on_gpu else peer
    batches = [128, 256, 512, 1024] if on_gpu else [8, 16, 32, 64]
    show(
        "sentence-transformers",
        best_seconds(lambda some, size: peer.encode(some, batch_size=size), texts, batches),
    )
    if args.onnx:
        show(
            "ONNX Runtime",
            best_seconds(onnx_embedder(args.onnx, peer.tokenizer, args.threads), texts, batches),
        )
    print(f"{len(texts)} texts of {tokens} tokens")


if __name__ == "__main__":
    main()
