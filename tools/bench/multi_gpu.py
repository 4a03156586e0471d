"""Measure on one NVIDIA card what it can show of several.

    python -m tools.bench.multi_gpu ./dacapo [PART ...] [--files FOLDER]

    layers  llama-3.1-8b by layers on the card named twice, beside the unsplit model
    shards  one rank's share of llama-3.3-70b by tensors, without its all-reduces, and predictions from that
    ranks   two processes serve llama-3.3-70b through NCCL, and one is killed; this needs 50 GiB on the card

The exit status is 1 if `layers` or `ranks` misses its target. Needs numpy.
"""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tools.lib.bench import bench
from tools.lib.commands import run
from tools.lib.server import HOST, Server
from tools.specs.files import files, memory_folder, spec, synthesize

LARGE = "llama-3.3-70b"
TESTS = ["-p", "2048", "-n", "128", "-r", "3"]
MIN_RATE_BY_LAYERS, MAX_PERCENT_OF_WEIGHTS, MAX_SECONDS_TO_FAIL = 0.93, 55, 12


@dataclass(frozen=True)
class Link:
    """What is assumed of an all-reduce on it."""

    seconds: float
    bytes_per_second: float

    def all_reduce(self, size: int, ranks: int) -> float:
        return self.seconds + 2 * (ranks - 1) / ranks * size / self.bytes_per_second


# Four fifths of the published rates in one direction: NVLink 4, and 16 lanes of PCIe 4.
LINKS = {"NVLink": Link(10e-6, 360e9), "PCIe": Link(25e-6, 25e9)}


def layers(args: argparse.Namespace) -> bool:
    ratios = []
    for _, file in files(["llama-3.1-8b"], args.files):
        whole, split = (bench(args.dacapo, file, [*TESTS, "--device", on]) for on in ("CUDA0", "CUDA0,CUDA0"))
        for one, two in zip(whole, split, strict=True):
            ratios.append(two.rate / one.rate)
            print(f"{one.name():16} unsplit {one.rate:7.0f}, by layers {two.rate:7.0f}: {ratios[-1]:.1%}")
    return min(ratios) >= MIN_RATE_BY_LAYERS


def write_shard(ranks: int, folder: Path) -> Path:
    """A model with rank 0's matrices: its share of the heads and of the MLP, and the whole output head."""
    shard = json.loads(spec(LARGE).read_text())
    for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        shard["metadata"][key] //= ranks
    for name, shape in shard["blocks"][0]["tensors"].items():
        if len(shape) == 2:
            shape[0 if name in ("attn_output.weight", "ffn_down.weight") else 1] //= ranks
    described, file = folder / f"{ranks}.json", folder / f"{ranks}.gguf"
    described.write_text(json.dumps(shard))
    synthesize(described, file, "q4_k_m")
    return file


def shards(args: argparse.Namespace) -> bool:
    sizes, counts = json.loads(spec(LARGE).read_text())["metadata"], [8, 4, 2]
    with tempfile.TemporaryDirectory(dir=memory_folder()) as folder, ThreadPoolExecutor() as pool:
        written = pool.map(lambda ranks: write_shard(ranks, Path(folder)), counts)
        for ranks, file in zip(counts, written, strict=True):
            for row in bench(args.dacapo, file, TESTS):
                tokens = row.prompt or 1
                seconds, size = tokens / row.rate, 4 * tokens * sizes["embedding_length"]
                rates = {
                    name: tokens / (seconds + 2 * sizes["block_count"] * link.all_reduce(size, ranks))
                    for name, link in LINKS.items()
                }
                predicted = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
                print(f"{ranks} shards, {row.name():16} {1e3 * seconds:7.2f} ms; predicted t/s: {predicted}")
    return True


@contextmanager
def second_rank(dacapo: str, command: str, file: Path) -> Iterator[tuple[list[str], subprocess.Popen[bytes]]]:
    """Starts rank 1, and gives rank 0's flags. NCCL takes both only if they seem to be on different hosts."""
    with socket.create_server((HOST, 0)) as unused:
        flags = f"-sm tensor -c 2048 --master-addr {HOST}:{unused.getsockname()[1]} --world-size 2".split()
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": "0"}
    words = [dacapo, command, "-m", str(file), *flags, "--node-rank", "1"]
    with subprocess.Popen(words, env={**os.environ, "NCCL_HOSTID": "1"}) as process:
        try:
            yield [*flags, "--node-rank", "0"], process
        finally:
            process.kill()


def fails_in_time(server: Server, other: subprocess.Popen[bytes]) -> bool:
    with ThreadPoolExecutor() as pool:
        request = pool.submit(
            server.call, "/completion", {"prompt": [5], "n_predict": 999, "ignore_eos": True}
        )
        time.sleep(1)
        other.kill()
        killed = time.perf_counter()
        status, text = request.result()
    seconds = time.perf_counter() - killed
    print(f"{seconds:.1f} s after rank 1 was killed: {status} {text}")
    return status >= 500 and "rank 1" in text and seconds < MAX_SECONDS_TO_FAIL


def ranks(args: argparse.Namespace) -> bool:
    passed = True
    for _, file in files([LARGE], args.files):
        with second_rank(args.dacapo, "inspect", file) as (flags, _):
            report = run(args.dacapo, "inspect", "-m", file, *flags).stdout
        percents = [int(percent) for percent in re.findall(r"\((\d+)% of the weights", report)]
        print(f"percents of the weights: {percents}")
        with (
            second_rank(args.dacapo, "serve", file) as (flags, other),
            Server(args.dacapo, str(file), "-np", "1", "-ub", "8", *flags) as server,
        ):
            reply = server.json("/completion", {"prompt": [5, 6, 7], "n_predict": 4, "ignore_eos": True})
            print(f"the answer has {reply['tokens_predicted']} tokens")
            print(run("nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv").stdout, end="")
            passed = fails_in_time(server, other) and max(percents) <= MAX_PERCENT_OF_WEIGHTS
    return passed


PARTS: dict[str, Callable[[argparse.Namespace], bool]] = {
    part.__name__: part for part in (layers, shards, ranks)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dacapo", help="the binary")
    parser.add_argument("parts", nargs="*", metavar="PART", help="by default all")
    parser.add_argument("--files", type=Path, metavar="FOLDER")
    args = parser.parse_intermixed_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    verdicts = [PARTS[part](args) for part in args.parts or PARTS]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
