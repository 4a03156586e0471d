#!/usr/bin/env python3
"""Fill fuzz/corpus with the inputs that fuzzing starts from: fuzz/seeds, and others made from testdata."""

import json
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path

FUZZ = Path(__file__).parent
TESTDATA = FUZZ.parent / "testdata"
U32, F32, STRING, ARRAY = 4, 6, 8, 9


def string(text: str) -> bytes:
    return struct.pack("<Q", len(text.encode())) + text.encode()


def value(item: object) -> tuple[int, bytes]:
    if isinstance(item, list):
        kinds, parts = zip(*map(value, item), strict=True)
        return ARRAY, struct.pack("<IQ", kinds[0], len(item)) + b"".join(parts)
    if isinstance(item, str):
        return STRING, string(item)
    return (U32, struct.pack("<I", item)) if isinstance(item, int) else (F32, struct.pack("<f", item))


def gguf(keys: dict[str, object], vectors: dict[str, int]) -> bytes:
    """A file with these keys, and vectors of ones of these lengths."""
    out, data = b"GGUF" + struct.pack("<IQQ", 3, len(vectors), len(keys)), b""
    for key, item in keys.items():
        kind, encoded = value(item)
        out += string(key) + struct.pack("<I", kind) + encoded
    for name, length in vectors.items():
        out += string(name) + struct.pack("<IQIQ", 1, length, 0, len(data))
        data += struct.pack("<f", 1) * length + bytes(-4 * length % 32)
    return out + bytes(-len(out) % 32) + data


def headers() -> Iterator[bytes]:
    for path in (TESTDATA / "fixtures").glob("*.gguf"):
        whole = path.read_bytes()
        yield whole[: whole.rindex(b".weight", 0, 40_000) + 256]
    for model in ("llama", "gpt2", "gemma4"):
        keys = {
            "model": model,
            "pre": "qwen2",
            "tokens": ["<unk>", "<eos>", "<0xFF>", "<think>", "▁", "u", "g", "ug"],
            "token_type": [2, 3, 6, 4, 1, 1, 1, 1],
            "scores": [-1.0] * 8,
            "merges": ["u g"],
            "bos_token_id": 1,
        }
        yield gguf({f"tokenizer.ggml.{key}": item for key, item in keys.items()}, {})


def checkpoint_files() -> Iterator[bytes]:
    for path in (TESTDATA / "checkpoint").iterdir():
        content = path.read_bytes()
        if path.suffix == ".safetensors":
            content = content[8:][: int.from_bytes(content[:8], "little")]
        yield path.name.encode() + b"\n" + content
    config = json.loads((TESTDATA / "checkpoint/config.json").read_text())
    scaling = {
        "factor": 8.0,
        "original_max_position_embeddings": 64,
        "low_freq_factor": 1,
        "high_freq_factor": 4,
    }
    for rope in ("llama3", "yarn", "linear"):
        yield (
            b"config.json\n"
            + json.dumps(config | {"rope_parameters": scaling | {"rope_type": rope}}).encode()
        )
    for family in ("qwen2", "qwen3_moe", "qwen3_5", "gemma", "gemma3", "gemma3n", "gemma4", "deepseek_v3"):
        yield b"config.json\n" + json.dumps(config | {"model_type": family}).encode()
    piece = b"\x0a\x0a\x0a\x01a\x15\x00\x00\x80\xbf\x18\x01"
    yield b"tokenizer.model\n" + 3 * piece + b"\x1a\x02\x18\x00"
    yield b'added_tokens.json\n{"<|a|>": 3}'
    yield b'chat_template.json\n{"chat_template": [{"name": "tool use", "template": "a"}]}'


def importance_matrices() -> Iterator[bytes]:
    name, columns = "blk.0.attn_q.weight", 32
    keys: dict[str, object] = {"imatrix.datasets": ["text"], "imatrix.chunk_count": 2}
    yield gguf(keys, {f"{name}.in_sum2": columns, f"{name}.counts": 1})
    entry = struct.pack(f"<I{len(name)}sII{columns}f", len(name), name.encode(), 2, columns, *range(columns))
    yield struct.pack("<I", 1) + entry + struct.pack("<II4s", 2, 4, b"text")


def texts() -> Iterator[bytes]:
    for line in (TESTDATA / "tokenizers/gpt-2.jsonl").read_bytes().splitlines():
        yield json.loads(line)["text"].encode()
    yield "<|im_end|><eos> é\r\n𝄞".encode("utf-16")


def main() -> None:
    shutil.copytree(FUZZ / "seeds", FUZZ / "corpus", dirs_exist_ok=True)
    made = {
        "gguf": headers,
        "checkpoint": checkpoint_files,
        "imatrix": importance_matrices,
        "tokenizer": texts,
    }
    for target, inputs in made.items():
        folder = FUZZ / "corpus" / target
        folder.mkdir(exist_ok=True)
        for index, content in enumerate(inputs()):
            (folder / f"seed-{index}").write_bytes(content)


if __name__ == "__main__":
    main()
