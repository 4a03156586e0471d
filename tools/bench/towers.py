"""Time vision towers beside transformers', with the shapes of Gemma 3's and of Qwen3.5's and random weights.

    python -m tools.bench.towers target/release/dacapo --device cuda

Each is timed for the tower alone, and from the image's file on. dacapo's times are the server's. Its tower's includes the
copies to and from the device, and the other runs to the first token of a language model with one narrow block.
transformers runs in f16 on a GPU, and in f32 on the CPU. Needs torch, torchvision, transformers and pillow.
"""

from __future__ import annotations

import argparse
import base64
import dataclasses
import io
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from tools.generate import towers
from tools.generate.checkpoint_cases import layers
from tools.generate.tower_cases import CASES, COLOURS, TowerCase
from tools.lib.server import Server

VIT = {"hidden_size": 1152, "intermediate_size": 4304}
BLOCKS = 27
CONTEXT = 8192
# The milliseconds of the tower alone, and from the file on.
Times = tuple[float, float]


def gemma3(blocks: int, side: int | None) -> tuple[TowerCase, int]:
    """The tower of every Gemma 3, and the side of its pictures."""
    side = (side or 896) // 56 * 56
    case, tokens = CASES["gemma3"], (side // 56) ** 2
    sizes = {"num_hidden_layers": blocks, "num_attention_heads": 16, "patch_size": 14, "image_size": side}
    return dataclasses.replace(
        case,
        text=case.text | layers("f") | {"hidden_size": 2560},
        vision=case.vision | VIT | sizes,
        processor=(case.processor[0], {"image_seq_length": tokens}),
        images=(case.images[0], {"size": {"height": side, "width": side}}),
        outer={"mm_tokens_per_image": tokens},
    ), side


def qwen35(blocks: int, side: int | None) -> tuple[TowerCase, int]:
    """The tower of Qwen3.5 from 9B on."""
    case, pixels = CASES["qwen35"], {"shortest_edge": 1 << 16, "longest_edge": 1 << 24}
    sizes = {"depth": blocks, "num_heads": 16, "patch_size": 16, "num_position_embeddings": 2304}
    return dataclasses.replace(
        case,
        text=case.text | layers("f") | {"hidden_size": 4096},
        vision=case.vision | VIT | sizes | {"out_hidden_size": 4096},
        images=(case.images[0], COLOURS | {"patch_size": 16, "size": pixels}),
    ), side or 1024


SHAPES = {"gemma3": gemma3, "qwen35": qwen35}


def picture_file(side: int, seed: int) -> bytes:
    towers.draw((side, side), seed).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def dacapo_times(args: argparse.Namespace, files: tuple[Path, Path], pictures: list[bytes]) -> list[Times]:
    flags = ["--mmproj", files[1], "--device", args.device, "-t", args.threads, "-c", CONTEXT, "-np", 1]
    with Server(str(args.dacapo), str(files[0]), *map(str, flags)) as server:

        def milliseconds(picture: bytes) -> Times:
            before = server.metric("vision_seconds_total")
            url = "data:image/jpeg;base64," + base64.b64encode(picture).decode()
            message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
            reply = server.json("/v1/chat/completions", {"messages": [message], "max_tokens": 1})
            return 1000 * (server.metric("vision_seconds_total") - before), reply["timings"]["prompt_ms"]

        server.json(
            "/completion", {"prompt": [5], "n_predict": 1}
        )  # The metrics start with the first request.
        return [milliseconds(picture) for picture in pictures]


def peer_times(model: Any, processor: Any, picture: bytes) -> Times:
    def now() -> float:
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    started = now()
    inputs = processor.image_processor([Image.open(io.BytesIO(picture))], return_tensors="pt")
    inputs = inputs.to(device=model.device, dtype=model.dtype)
    prepared = now()
    model.model.get_image_features(**inputs)
    ended = now()
    return ended - prepared, ended - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dacapo", type=Path, help="the dacapo binary")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--only", nargs="+", default=list(SHAPES), choices=list(SHAPES))
    parser.add_argument("--blocks", type=int, default=BLOCKS, help="fewer make a quick trial")
    parser.add_argument("--side", type=int, help="a picture's pixels; by default 896 and 1,024")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.set_num_threads(args.threads)

    print("median ms  pixels  tower: dacapo  transformers  from the file: dacapo  transformers")
    for name in args.only:
        case, side = SHAPES[name](args.blocks, args.side)
        case = dataclasses.replace(case, text=case.text | {"max_position_embeddings": CONTEXT})
        # No picture comes twice, as the server would remember it. The first only warms up.
        pictures = [picture_file(side, seed) for seed in range(1 + args.repeats)]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch) / name
            model, processor = towers.write_checkpoint(case, folder)
            own = dacapo_times(args, towers.convert(args.dacapo, folder, folder), pictures)
        model = model.to("cuda", torch.float16) if args.device == "cuda" else model
        peer = [peer_times(model, processor, picture) for picture in pictures]
        medians = [
            statistics.median(it[kind] for it in times[1:]) for kind in (0, 1) for times in (own, peer)
        ]
        print("{:10} {:6} {:14.1f} {:13.1f} {:22.1f} {:13.1f}".format(name, side, *medians), flush=True)


if __name__ == "__main__":
    main()
