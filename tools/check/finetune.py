"""Check `dacapo finetune` on a real model against PyTorch, and its adapter against llama.cpp.

    python -m tools.check.finetune BINARY REPOSITORY F16_FILE [--quantized FILE]
        [--llama-cpp FOLDER] [--device NAME]

losses   From the same adapter and text, the first 20 losses are within 1% of PyTorch's, which runs the
         repository's own weights in f32. F16_FILE is its conversion, of the llama architecture.
         Those steps also cut the text's perplexity by 4% or more.
learning With --quantized: 8 epochs over 3,000 characters at -c 128 cut their perplexity by 30% or more.
adapter  With --llama-cpp, the folder of its programs: it finds each adapter's perplexity within 2%.

Needs torch, transformers and gguf.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import gguf
import torch
import transformers

from tools.lib.commands import run
from tools.lib.paths import TESTDATA

TEXT = (TESTDATA / "perplexity.txt").read_text()
STEPS, TOKENS, RANK, RATE = 20, 32, 8, 1e-3
PROJECTIONS = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def output(*command: object) -> str:
    done = run(*command)
    return done.stdout + done.stderr


def attach(model: torch.nn.Module, path: Path) -> list[torch.Tensor]:
    """Gives the model a random adapter, writes that to `path`, and returns its factors."""
    writer, parameters = gguf.GGUFWriter(path, "llama"), []
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for block in range(model.config.num_hidden_layers):
        for name, module in PROJECTIONS.items():
            linear = model.get_submodule(f"model.layers.{block}.{module}")
            a = torch.randn(RANK, linear.in_features) / linear.in_features**0.5
            b = 1e-3 * torch.randn(linear.out_features, RANK)
            stored = b
            if name in ("attn_q", "attn_k"):
                # The file has the two values of each rotary pair side by side.
                stored = b.reshape(-1, 2, model.config.head_dim // 2, RANK).transpose(1, 2).reshape(b.shape)
            writer.add_tensor(f"blk.{block}.{name}.weight.lora_a", a.clone().numpy())
            writer.add_tensor(f"blk.{block}.{name}.weight.lora_b", stored.clone().numpy())
            parameters += [a.requires_grad_(), b.requires_grad_()]
            linear.register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a.T @ b.T)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return parameters


def losses_match(args: argparse.Namespace, folder: Path) -> bool:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.repository, dtype=torch.float32)
    parameters = attach(model.requires_grad_(False), folder / "start.gguf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.repository)
    # Two epochs, with too few batches for any to be held out.
    tokens = tokenizer.encode(TEXT, add_special_tokens=False)[: STEPS // 2 * TOKENS + 1]
    (folder / "short.txt").write_text(tokenizer.decode(tokens) + "\n")

    optimizer, want = torch.optim.AdamW(parameters), []
    for step in range(STEPS):
        batch = torch.tensor(tokens[step % (STEPS // 2) * TOKENS :][: TOKENS + 1])
        loss = torch.nn.functional.cross_entropy(model(batch[None, :-1]).logits[0], batch[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.param_groups[0]["lr"] = RATE * (STEPS - step) / STEPS  # The warm-up is the first step.
        optimizer.step()
        optimizer.zero_grad()
        want.append(loss.item())

    flags = f"--device {args.device} -c {TOKENS} -lr {RATE} -epochs 2 --no-shuffle".split()
    files = ["-f", folder / "short.txt", "--lora", folder / "start.gguf", "-o", folder / "end.gguf"]
    log = output(args.binary, "finetune", "-m", args.f16_file, *files, *flags)
    got = [float(found) for found in re.findall(r": loss ([\d.]+)", log)]
    worst: float = max(abs(ours / theirs - 1) for ours, theirs in zip(got, want, strict=True))
    print(f"losses: from {got[0]} to {got[-1]}, at most {worst:.3%} from PyTorch's", flush=True)
    # Twice llama.cpp's allowance, so that it cannot agree while it ignores the adapter.
    gains = adapter_gains(args, args.f16_file, folder / "short.txt", folder / "end.gguf", share=0.04)
    return worst < 0.01 and gains


def perplexity(model: Path, text: Path, *command: object) -> float:
    return float(re.findall(r"PPL = ([\d.]+)", output(*command, "-m", model, "-f", text, "-c", 128))[-1])


def adapter_gains(args: argparse.Namespace, model: Path, text: Path, adapter: Path, share: float) -> bool:
    """Whether it cuts the text's perplexity by that share, and llama.cpp agrees."""
    ours = [args.binary, "perplexity", "--device", args.device]
    before, after = perplexity(model, text, *ours), perplexity(model, text, *ours, "--lora", adapter)
    print(f"perplexity: {before} before and {after} after", flush=True)
    theirs = after
    if args.llama_cpp:
        theirs = perplexity(model, text, args.llama_cpp / "llama-perplexity", "--lora", adapter)
        print(f"adapter: llama.cpp finds {theirs}, {theirs / after - 1:+.2%}", flush=True)
    return after <= (1 - share) * before and abs(theirs / after - 1) < 0.02


def learns(args: argparse.Namespace, folder: Path) -> bool:
    text, adapter = folder / "text.txt", folder / "learned.gguf"
    text.write_text(TEXT[:3000])
    files, start = ["-m", args.quantized, "-f", text, "-o", adapter], time.monotonic()
    output(args.binary, "finetune", "--device", args.device, *files, "-c", 128, "-epochs", 8)
    print(f"learning: {time.monotonic() - start:.0f} s", flush=True)
    return adapter_gains(args, args.quantized, text, adapter, share=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("repository")
    parser.add_argument("f16_file", type=Path)
    parser.add_argument("--quantized", type=Path, metavar="FILE")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checks = [losses_match, learns] if args.quantized else [losses_match]
        results = [check(args, Path(folder)) for check in checks]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
