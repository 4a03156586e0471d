"""The specs as GGUF files, in the block types that llama.cpp was timed with."""

import json
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SPEC_FOLDER = Path(__file__).resolve().parent
PEER = json.loads((SPEC_FOLDER / "baselines/peer-h100.json").read_text())
AHEAD = 4


def spec(model: str) -> Path:
    return SPEC_FOLDER / f"{model}.json"


def rough_size(model: str) -> int:
    metadata = json.loads(spec(model).read_text())["metadata"]
    width: int = metadata["embedding_length"] * (2 if "expert_count" in metadata else 1)
    return int(metadata["block_count"] * width**2)


def files(models: list[str], given: Path | None) -> Iterator[tuple[str, Path]]:
    """Each model's file, which lasts until the next is asked for."""
    memory = Path("/dev/shm")
    with (
        tempfile.TemporaryDirectory(dir=memory if memory.is_dir() else None) as folder,
        ThreadPoolExecutor(AHEAD) as pool,
    ):

        def make(model: str) -> Path:
            if given and (file := given / f"{model}.gguf").exists():
                return file
            file = Path(folder) / f"{model}.gguf"
            synth = ["-m", "tools.generate.synth_gguf", spec(model), file, "--type", PEER[model]["type"]]
            subprocess.run([sys.executable, *map(str, synth)], check=True, stdout=subprocess.DEVNULL)
            return file

        coming = deque(pool.submit(make, model) for model in models[:AHEAD])
        for index, model in enumerate(models):
            file = coming.popleft().result()
            coming.extend(pool.submit(make, later) for later in models[index + AHEAD :][:1])
            yield model, file
            if file.parent == Path(folder):
                file.unlink()
