"""Time the Vulkan back end beside llama.cpp's, with cooperative matrices and without.

    python -m tools.bench.vulkan target/release/dacapo LLAMA_BENCH [--models A,B] [--files FOLDER]

Both are held to VK_KHR_cooperative_matrix, which is what AMD and Intel have. llama.cpp gets its best over flash
attention and two micro-batches. Each model is synthesized, timed and deleted, unless FOLDER/NAME.gguf exists. A figure
is the median of the repeats. Needs numpy.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from tools.specs.files import files

MODELS = "llama-3.1-8b,qwen3-4b,gemma-3-4b,qwen3.5-0.8b,qwen3.5-35b-a3b"
# The variables that choose each path, in both engines.
PATHS = {
    "matrices": {"GGML_VK_DISABLE_COOPMAT2": "1"},
    "packed": {"GGML_VK_DISABLE_COOPMAT2": "1", "GGML_VK_DISABLE_COOPMAT": "1", "DACAPO_PORTABLE": "1"},
}
PEER_FLAGS = ["-fa", "0,1", "-ub", "512,2048"]


def best_rates(command: list[str], variables: dict[str, str]) -> dict[str, float]:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
    best: dict[str, float] = defaultdict(float)
    for row in map(json.loads, done.stdout.splitlines()):
        test = f"pp{row['n_prompt']}" if row["n_prompt"] else f"tg{row['n_gen']}"
        best[test] = max(best[test], statistics.median(row["samples_ts"]))
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dacapo")
    parser.add_argument("llama_bench")
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    parser.add_argument("-p", "--prompt", default="2048")
    parser.add_argument("-n", "--generated", default="128")
    parser.add_argument("-r", "--repeats", default="3")
    args = parser.parse_args()

    # Named a device, llama.cpp fails where it would otherwise fall back on the CPU.
    flags = [
        "--device",
        "Vulkan0",
        "-p",
        args.prompt,
        "-n",
        args.generated,
        "-r",
        args.repeats,
        "-o",
        "jsonl",
    ]
    ratios: dict[tuple[str, str], list[float]] = defaultdict(list)
    print(f"{'model':18}{'path':10}{'test':8}{'dacapo':>10}{'llama.cpp':>10}")
    for model, file in files(args.models.split(","), args.files):
        for path in args.paths:
            ours = best_rates([args.dacapo, "bench", "-m", str(file), *flags], PATHS[path])
            theirs = best_rates([args.llama_bench, "-m", str(file), *flags, *PEER_FLAGS], PATHS[path])
            for test, rate in ours.items():
                ratios[path, test].append(ratio := rate / theirs[test])
                print(
                    f"{model:18}{path:10}{test:8}{rate:10.1f}{theirs[test]:10.1f} {ratio:5.2f}x", flush=True
                )
    for (path, test), own in ratios.items():
        print(
            f"{path:10}{test:8} geometric mean {statistics.geometric_mean(own):.2f}x, worst {min(own):.2f}x"
        )


if __name__ == "__main__":
    main()
