"""Check models that are larger than an NVIDIA GPU's memory, which `--gpu-memory 8GiB` stands in for.

    python -m tools.check.placement BINARY [--models A,B] [--files FOLDER] [--json OUT]

Each model gets one `bench` that fills a context of 8,192 tokens and then, with the weights where that
put them, times pp2048 and tg128 once each, after a warm-up. A second one times the same once with
`--device cpu`, which has no plans to warm up. They must show that:

memory   The peak of nvidia-smi's `memory.used`, less what it was before, is from 7 to 8 GiB.
speed    pp2048 is at least 5 times the CPU's, and tg128 1.2 times.

Nothing else may use the GPU meanwhile. FOLDER/NAME.gguf is used if it exists. Other models are
synthesized in memory and deleted after use, which takes about 70 GiB with the runs. Needs numpy.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from tools.specs.files import files

MODELS = "qwen3.5-35b-a3b,qwen3.6-27b"
CONTEXT, MIN_MIB, MAX_MIB = 8192, 7 << 10, 8 << 10
# The `-pg` of each timed test, and the least ratio to the CPU.
TESTS = {"pp2048": ("2048,0", 5.0), "tg128": ("0,128", 1.2)}
USED_MIB = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
SECONDS_PER_COMMAND = 300

Row = dict[str, Any]


def bench(binary: str, file: Path, flags: list[str]) -> list[Row]:
    """The rows of TESTS, which come last. Notes pass through to standard error."""
    tests = [word for lengths, _ in TESTS.values() for word in ("-pg", lengths)]
    command = [binary, "bench", "-m", str(file), "-p", "0", "-n", "0", "-r", "1", "-o", "jsonl"]
    output = subprocess.check_output([*command, *flags, *tests], text=True, timeout=SECONDS_PER_COMMAND)
    return [json.loads(line) for line in output.splitlines()][-len(TESTS) :]


def measure(binary: str, file: Path) -> Row:
    idle = int(subprocess.check_output(USED_MIB, text=True))
    flags = ["--device", "cuda", "--gpu-memory", f"{MAX_MIB}MiB", "-pg", f"{CONTEXT - 1},1"]
    with subprocess.Popen([*USED_MIB, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            split = bench(binary, file, flags)
        finally:
            watcher.terminate()
        peak = max(map(int, watcher.communicate()[0].split()), default=idle)
    cpu = bench(binary, file, ["--device", "cpu", "--no-warmup"])
    return {"peak_mib": peak - idle, "split": split, "cpu": cpu}


def judge(model: str, result: Row) -> bool:
    peak = result["peak_mib"]
    verdicts = [(MIN_MIB <= peak <= MAX_MIB, f"peak {peak} MiB (from {MIN_MIB} to {MAX_MIB})")]
    for (name, (_, least)), split, cpu in zip(TESTS.items(), result["split"], result["cpu"], strict=True):
        ratio = split["avg_ts"] / cpu["avg_ts"]
        rates = f"{split['avg_ts']:.1f} t/s, the CPU {cpu['avg_ts']:.1f} on {cpu['n_threads']} threads"
        verdicts.append((ratio >= least, f"{name} {rates}: {ratio:.2f}x (at least {least})"))
    for holds, text in verdicts:
        print(f"{'ok  ' if holds else 'FAIL'} {model}: {text}", flush=True)
    return all(holds for holds, _ in verdicts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary")
    parser.add_argument("--models", default=MODELS)
    parser.add_argument("--files", type=Path)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()

    results, passed, start = {}, True, time.monotonic()
    for model, file in files(args.models.split(","), args.files):
        try:
            results[model] = measure(args.binary, file)
            passed &= judge(model, results[model])
        except (OSError, subprocess.SubprocessError) as error:
            print(f"FAIL {model}: {error}", flush=True)
            passed = False
        if args.json:
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    print(f"{'passed' if passed else 'failed'} in {time.monotonic() - start:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
