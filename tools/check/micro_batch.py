"""Check the automatic micro-batch and the predicted memory on an NVIDIA GPU, for every spec in tools/specs.

    python -m tools.check.micro_batch BINARY [--models A,B] [--files FOLDER] [--repeats N] [--json OUT]

Each model gets one `inspect` and one `bench -p 8192 -n 0 -ub auto,512,1024,2048,4096,8192`, which must
show that:

speed    `auto` is within 3% of the best explicit size, and no slower than 512. Rates are medians.
memory   The GPU's peak use, from the start of `bench` to the end of `auto`'s test, is within 5% of what
         `inspect` predicts, and at most the file's size + the caches + 2 GiB.

The peak includes the driver's context. `bare` is what `inspect` itself took, which opens the GPU and
allocates nothing. Nothing else may use the GPU meanwhile. A profile of `dacapo tune` changes `auto`.

FOLDER/NAME.gguf is used if it exists. Other models are synthesized in the background, a few ahead,
and deleted after use. Needs numpy.
"""

import argparse
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Any

from tools.lib.commands import Failure
from tools.lib.gpu_memory import MIB, MemoryMonitor
from tools.specs.files import PEER, files, rough_size

PROMPT, SIZES = 8192, [512, 1024, 2048, 4096, 8192]
MIN_SHARE, MAX_ERROR, ALLOWANCE_MIB = 0.97, 0.05, 2048

Row = dict[str, Any]


def measure(args: argparse.Namespace, monitor: MemoryMonitor, file: Path) -> Row:
    def command(name: str, flags: str) -> list[str]:
        return [str(args.binary.resolve()), name, "-m", str(file), "--device", args.device, *flags.split()]

    lines, bare = monitor.watch(command("inspect", f"-c {PROMPT} --no-cache-prompt"), first_line_only=False)
    predicted = dict(re.findall(r"^  (caches|total) +([\d.]+) MiB$", "".join(lines), re.MULTILINE))
    flags = f"-p {PROMPT} -n 0 -ub auto,{','.join(map(str, SIZES))} -r {args.repeats} -o jsonl"
    lines, peak = monitor.watch(command("bench", flags), first_line_only=True)
    tests = [json.loads(line) for line in lines]
    auto, *rates = (statistics.median(test["samples_ts"]) for test in tests)
    return {
        "auto_size": tests[0]["n_ubatch"],
        "auto_rate": auto,
        "rates": dict(zip(SIZES, rates, strict=True)),
        "share": auto / max(rates),
        "peak_mib": peak,
        "bare_mib": bare,
        "predicted_mib": float(predicted["total"]),
        "error": peak / float(predicted["total"]) - 1,
        "bound_mib": file.stat().st_size / MIB + float(predicted["caches"]) + ALLOWANCE_MIB,
    }


def faults(row: Row) -> list[str]:
    slower_than_512 = row["auto_size"] != SIZES[0] and row["auto_rate"] < row["rates"][SIZES[0]]
    found = {
        "not near the best": row["share"] < MIN_SHARE,
        "slower than 512": slower_than_512,
        "memory mispredicted": abs(row["error"]) > MAX_ERROR,
        "memory past the bound": row["peak_mib"] > row["bound_mib"],
    }
    return [fault for fault, holds in found.items() if holds]


HEADING = (
    f"{'model':17}{'auto':>5}{'t/s':>8}{''.join(f'{size:8}' for size in SIZES)}{'share':>7}"
    f"{'peak MiB':>10}{'predicted':>10}{'error':>8}{'bare':>6}{'bound':>7}"
)


def cells(row: Row) -> str:
    rates = "".join(f"{rate:8.0f}" for rate in [row["auto_rate"], *row["rates"].values()])
    memory = "{peak_mib:10.0f}{predicted_mib:10.0f}{error:+8.1%}{bare_mib:6.0f}{bound_mib:7.0f}".format(**row)
    return f"{row['auto_size']:5}{rates}{row['share']:7.1%}{memory}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("--models", help="names of specs; all of them, the small ones first, by default")
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--gpu", type=int, default=0, help="the GPU's index in nvidia-smi")
    parser.add_argument("--json", type=Path, help="is rewritten after each model")
    args = parser.parse_args()
    models = list(dict.fromkeys(args.models.split(","))) if args.models else sorted(PEER, key=rough_size)
    if unknown := [model for model in models if model not in PEER]:
        parser.error(f"there is no spec {unknown[0]}; choose from {', '.join(PEER)}")
    if not args.binary.is_file():
        parser.error(f"there is no file {args.binary}")
    try:
        monitor = MemoryMonitor(args.gpu)
    except OSError as error:
        parser.error(f"an NVIDIA driver is needed: {error}")

    print(HEADING, flush=True)
    rows: list[Row] = []
    for model, file in files(models, args.files):
        try:
            row = measure(args, monitor, file)
            shown, found = cells(row), faults(row)
        except Failure as failure:
            row, shown, found = {}, "", [str(failure)]
        rows.append({"model": model, **row, "faults": found})
        print(f"{model:17}{shown}  {'; '.join(found) or 'ok'}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(rows, indent=1))
    passed = sum(not row["faults"] for row in rows)
    print(f"{passed}/{len(rows)} models passed")
    sys.exit(0 if passed == len(rows) else 1)


if __name__ == "__main__":
    main()
