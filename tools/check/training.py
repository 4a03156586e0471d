"""Check `dacapo finetune` on tiny checkpoints of any family against PyTorch and PEFT.

    python -m tools.check.training BINARY [--only CASE...] [--device NAME]

dacapo makes an adapter for a checkpoint of tools.generate.tiny_checkpoints, with its experts if it has any, and
converts that for PEFT. From there, the first 20 losses of both must be within 0.1% of each other.

Needs torch, transformers, peft and gguf.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

# PyTorch's vector kernels differ among processors, by enough to change a router's choice within the 20 steps.
os.environ["ATEN_CPU_CAPABILITY"] = "default"

import gguf
import numpy as np
import peft
import torch
import transformers

from tools.check.finetune import STEPS
from tools.generate.checkpoint_cases import CASES
from tools.generate.tiny_checkpoints import TEXT, load, write
from tools.lib.commands import Failure, run

# With experts each: a gated delta net, latent attention as in GLM-4.7-Flash, GLM-4.5, sinks, and Mamba-2.
USUAL = ["qwen35moe", "deepseek2", "glm4moe", "gpt-oss", "granitehybrid"]
RANK, RATE, LIMIT = 4, 2e-3, 0.001
BATCHES, CHARACTERS = 5, 500


def randomize_second_factors(adapter: Path) -> None:
    random = np.random.default_rng(0)
    for tensor in gguf.GGUFReader(adapter, "r+").tensors:
        if tensor.name.endswith("lora_b"):
            tensor.data[...] = random.normal(0, 0.02, tensor.data.shape)


def pytorch_losses(model: Any, batches: list[list[int]]) -> list[float]:
    for name, layer in model.named_modules():
        # A GGUF file has one epsilon, while transformers keeps its default in the norms of MLA's latents.
        if name.endswith("_a_layernorm"):
            layer.variance_epsilon = model.config.rms_norm_eps
        # dacapo trains the second factors with their scale in them.
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.lora_B["default"].weight.data *= layer.scaling["default"]
            layer.scaling["default"] = 1.0
    parameters = [it for name, it in model.named_parameters() if "lora_" in name]
    for parameter in parameters:
        # Where PEFT has one matrix for several of the file's, zeros keep their adapters apart.
        parameter.requires_grad_().register_hook(lambda gradient, used=parameter != 0: gradient * used)
    optimizer, losses = torch.optim.AdamW(parameters), []
    for step in range(STEPS):
        batch = torch.tensor(batches[step % len(batches)])
        logits = model(input_ids=batch[None, :-1], use_cache=False).logits[0]
        loss = torch.nn.functional.cross_entropy(logits, batch[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = RATE * (STEPS - step) / STEPS  # The warm-up is the first step.
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        losses.append(loss.item())
    return losses


def losses(name: str, folder: Path, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """dacapo's, and PyTorch's."""
    base, model, start, text, log = (folder / it for it in ("base", "m", "start", "text.txt", "log"))
    base.mkdir()
    write(CASES[name], base)
    run(args.binary, "convert", base, "-o", model, "--outtype", "f32")

    text.write_text(TEXT[:CHARACTERS], encoding="utf-8")
    tokens, bos = (
        json.loads(run(args.binary, "tokenize", "-m", model, "--ids", "-p", it).stdout)
        for it in (TEXT[:CHARACTERS], "")
    )
    context = math.ceil((len(tokens) - 1) / BATCHES)
    pieces = [tokens[first:][: context + 1] for first in range(0, len(tokens) - 1, context)]

    finetune = [args.binary, "finetune", "-m", model, "-f", text, "-c", context, "--device", args.device]
    has_experts = any("_exps." in tensor.name for tensor in gguf.GGUFReader(model).tensors)
    run(*finetune, "-o", start, "-epochs", 1, "--rank", RANK, *["--expert-rank", RANK - 1] * has_experts)
    randomize_second_factors(start)
    run(args.binary, "convert", start, "-o", folder / "peft", "--base", base)
    further = ["--lora", start, "-lr", RATE, "-epochs", STEPS // BATCHES, "--no-shuffle", "--loss-log", log]
    run(*finetune, "-o", folder / "end", *further)
    got = [json.loads(line)["loss"] for line in log.read_text().splitlines()]
    adapted = peft.PeftModel.from_pretrained(load(CASES[name], base), folder / "peft")
    return got, pytorch_losses(adapted, [bos + piece[len(bos) :] for piece in pieces])


def holds(name: str, args: argparse.Namespace) -> bool:
    try:
        with tempfile.TemporaryDirectory() as folder:
            got, want = losses(name, Path(folder), args)
        worst = max(abs(ours / theirs - 1) for ours, theirs in zip(got, want, strict=True))
        # Losses that stay where they began would agree without any gradient.
        good = worst < LIMIT and got[-BATCHES] < (1 - 10 * LIMIT) * got[0]
        detail = f"from {got[0]:.4f} to {got[-BATCHES]:.4f}, at most {worst:.4%} from PyTorch's"
    except Failure as failure:
        good, detail = False, str(failure)
    print(f"{name:22} {'ok  ' if good else 'FAIL'} {detail}", flush=True)
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--only", nargs="+", choices=CASES, default=USUAL, metavar="CASE")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    results = [holds(name, args) for name in args.only]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
