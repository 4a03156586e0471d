"""Tiny random transformers checkpoints of every family, for tools.check.convert.

    python -m tools.generate.tiny_checkpoints CASE DIR

writes one of them; testdata/checkpoint is the case `llama-sharded`. Sizes and layer patterns
differ from those of testdata/fixtures. Needs torch, transformers and sentencepiece.
"""

from __future__ import annotations

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from tools.lib.paths import TESTDATA

TEXT = (TESTDATA / "perplexity.txt").read_text(encoding="utf-8")
TOKENS = 400
SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>"]
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?LETTER+|DIGITS"
    r"| ?[^\sMARKS\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    name: WORDS.replace("LETTER", letter).replace("DIGITS", digits).replace("MARKS", marks)
    for name, letter, digits, marks in [
        ("llama-bpe", r"\p{L}", r"\p{N}{1,3}", r"\p{L}"),
        ("qwen2", r"\p{L}", r"\p{N}", r"\p{L}"),
        ("qwen35", r"[\p{L}\p{M}]", r"\p{N}", r"\p{L}\p{M}"),
    ]
}

Config = dict[str, Any]


@dataclass(frozen=True)
class Case:
    model_type: str
    # A key of PATTERNS, "characters" for a tokenizer.json, or "sentencepiece".
    tokenizer: str
    config: Config
    # The keys of a multimodal model around the text model.
    wrapper: Config | None = None
    # Leave config.json as given here, with old spellings and without defaults, as publishers did.
    as_published: bool = False
    # Store the experts stacked, as transformers holds them in memory.
    stacked: bool = False
    shard_bytes: int = 1 << 30
    # False where llama.cpp hard-codes what the case varies.
    fits_llama_cpp: bool = True


def sizes(**changes: Any) -> Config:
    return {
        "vocab_size": TOKENS + 16,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 3,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    } | changes


def layers(pattern: str) -> Config:
    kinds = {"f": "full_attention", "s": "sliding_attention", "l": "linear_attention"}
    return {"num_hidden_layers": len(pattern), "layer_types": [kinds[kind] for kind in pattern]}


def without(config: Config, *keys: str) -> Config:
    return {key: value for key, value in config.items() if key not in keys}


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = {"original_max_position_embeddings": 128}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
LINEAR = {"rope_type": "linear", "factor": 3.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GEMMA = sizes(sliding_window=19, query_pre_attn_scalar=32)
GEMMA3N = sizes(sliding_window=19, vocab_size_per_layer_input=TOKENS, laurel_rank=32)
GEMMA4 = sizes(sliding_window=19, global_head_dim=64, vocab_size_per_layer_input=TOKENS + 16)
DELTA_NET = sizes(
    head_dim=64,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
    rope_parameters={"rope_type": "default", "rope_theta": 5e4, "mrope_section": [3, 3, 2]},
)
QWEN35_MOE = without(DELTA_NET, "intermediate_size") | EXPERTS | {"shared_expert_intermediate_size": 96}
QWEN_VISION = {"vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}}
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LATENT = (
    without(sizes(num_key_value_heads=6), "head_dim")
    | without(EXPERTS, "num_experts")
    | {
        "n_routed_experts": 6,
        "kv_lora_rank": 96,
        "q_lora_rank": 64,
        "qk_rope_head_dim": 32,
        "qk_nope_head_dim": 64,
        "v_head_dim": 32,
        "routed_scaling_factor": 1.5,
    }
)

# fmt: off
CASES = {
    "llama": Case("llama", "characters", sizes(attention_bias=True, mlp_bias=True)),
    "llama-sharded": Case(
        "llama", "llama-bpe",
        sizes(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2,
              num_key_value_heads=1, tie_word_embeddings=True),
        shard_bytes=30_000,
    ),
    "llama-llama3": Case(
        "llama", "llama-bpe", sizes(rope_theta=5e4, rope_scaling=LLAMA3 | ORIGINAL), as_published=True
    ),
    "llama-linear": Case("llama", "sentencepiece", sizes(rope_parameters=LINEAR)),
    "mistral": Case("mistral", "sentencepiece", sizes(sliding_window=256)),
    "qwen2": Case("qwen2", "qwen2", without(sizes(num_attention_heads=3, num_key_value_heads=1), "head_dim")),
    "qwen2-yarn": Case(
        "qwen2", "qwen2", sizes(hidden_size=192, rope_theta=1e6, rope_scaling={"type": "yarn", "factor": 4.0} | ORIGINAL),
        as_published=True,
    ),
    "qwen3": Case("qwen3", "qwen2", sizes(head_dim=96, tie_word_embeddings=True)),
    "qwen3-yarn": Case(
        "qwen3", "qwen2", sizes(rope_parameters=YARN | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3}),
        fits_llama_cpp=False,
    ),
    "qwen3moe": Case("qwen3_moe", "qwen2", sizes(norm_topk_prob=True) | EXPERTS),
    "qwen3moe-stacked": Case("qwen3_moe", "qwen2", sizes() | EXPERTS, stacked=True, fits_llama_cpp=False),
    "gemma": Case("gemma", "sentencepiece", sizes(hidden_size=192)),
    "gemma2": Case(
        "gemma2", "sentencepiece",
        GEMMA | {"num_hidden_layers": 4, "query_pre_attn_scalar": 48, "attn_logit_softcapping": 4.0},
    ),
    "gemma2-27b": Case("gemma2", "characters", GEMMA | {"num_hidden_layers": 46, "query_pre_attn_scalar": 16}),
    "gemma3": Case("gemma3_text", "characters", GEMMA | layers("ssfssfs") | {"query_pre_attn_scalar": 48}),
    "gemma3-irregular": Case("gemma3_text", "characters", GEMMA | layers("fssf"), fits_llama_cpp=False),
    "gemma3-multimodal": Case(
        "gemma3_text", "sentencepiece",
        {"vocab_size": TOKENS + 16, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 7,
         "sliding_window": 19, "rope_scaling": LINEAR},
        wrapper={"vision_config": SIGLIP}, as_published=True,
    ),
    "gemma3n": Case(
        "gemma3n_text", "sentencepiece",
        GEMMA3N | {"num_hidden_layers": 30, "num_kv_shared_layers": 10, "laurel_rank": 64,
                   # Wide, since llama.cpp takes the deviation of the gates with n - 1, not n.
                   "intermediate_size": 4096},
    ),
    "gemma3n-irregular": Case(
        "gemma3n_text", "characters",
        GEMMA3N | layers("sfssfs") | {
            "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "altup_num_inputs": 3,
            "intermediate_size": [64, 96] * 3, "activation_sparsity_pattern": [0.9, 0.0, 0.5, 0.0, 0.0, 0.0],
            "final_logit_softcapping": 8.0,
        },
        fits_llama_cpp=False,
    ),
    "gemma4": Case(
        "gemma4_text", "characters",
        GEMMA4 | layers("ssfssfsf") | {
            "num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 64,
            "final_logit_softcapping": 10.0,
        },
        wrapper={}, as_published=True,
    ),
    "gemma4-moe": Case(
        "gemma4_text", "characters",
        GEMMA4 | layers("sfsf") | without(EXPERTS, "num_experts_per_tok") | {
            "enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True, "num_global_key_value_heads": 1,
        },
    ),
    "qwen35": Case("qwen3_5_text", "qwen35", DELTA_NET | layers("llfll"), wrapper=QWEN_VISION),
    "qwen35-irregular": Case(
        "qwen3_5_text", "qwen35", DELTA_NET | layers("fllf") | {"linear_value_head_dim": 64, "linear_conv_kernel_dim": 3},
        fits_llama_cpp=False,
    ),
    "qwen35moe": Case("qwen3_5_moe_text", "qwen35", QWEN35_MOE | layers("lllf")),
    "qwen35moe-multimodal": Case(
        "qwen3_5_moe_text", "qwen35", QWEN35_MOE | layers("lf"), wrapper=QWEN_VISION, stacked=True
    ),
    "deepseek2": Case("glm4_moe_lite", "llama-bpe", LATENT),
    "deepseek2-irregular": Case(
        "deepseek_v3", "llama-bpe",
        LATENT | {
            "q_lora_rank": None, "rope_interleave": False, "first_k_dense_replace": 2, "n_shared_experts": 2,
            "norm_topk_prob": False, "n_group": 1, "topk_group": 1,
        },
        fits_llama_cpp=False,
    ),
}
# fmt: on


def write_tokenizer(kind: str, folder: Path) -> list[int]:
    """Train a tokenizer on TEXT and return its ids for it, without a BOS."""
    names = {f"{name.strip('<>')}_token": name for name in SPECIAL}
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"chat_template": "{{ messages }}"}))
    if kind == "sentencepiece":
        with (folder / "tokenizer.model").open("wb") as file:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(TEXT.splitlines()),
                model_writer=file,
                model_type="bpe",
                vocab_size=TOKENS,
                byte_fallback=True,
                normalization_rule_name="identity",
                remove_extra_whitespaces=False,
                add_dummy_prefix=False,
                minloglevel=2,
                **{f"{name.strip('<>')}_id": index for index, name in enumerate(SPECIAL)},
            )
        return list(sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model")).encode(TEXT))

    tokenizer = Tokenizer(models.BPE(byte_fallback=kind == "characters"))
    if kind == "characters":
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("▁?[^▁\n]*"), "isolated")
        reserved = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)]
        trainer = trainers.BpeTrainer(vocab_size=TOKENS, special_tokens=reserved, show_progress=False)
    else:
        split = pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
        trainer = trainers.BpeTrainer(
            vocab_size=TOKENS,
            special_tokens=SPECIAL,
            initial_alphabet=to_bytes.alphabet(),
            show_progress=False,
        )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 2)])
    saved = json.loads(tokenizer.to_str())
    del saved["added_tokens"][len(SPECIAL) :]  # Byte tokens are part of the model, not added to it.
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return list(tokenizer.encode(TEXT, add_special_tokens=False).ids)


def randomize(model: Any) -> None:
    """Move every norm, bias and scale well off its neutral value, and make every matrix matter."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        elif name.endswith("A_log"):
            tensor.uniform_(-3, 0)
        elif name.endswith("correct_output_scale"):
            tensor.normal_()
        else:
            tensor.add_(torch.randn_like(tensor), alpha=0.2)
    # These families do not scale their scores. Attention that sharp would amplify every rounding.
    if model.config.model_type.startswith(("gemma3n", "gemma4")):
        for name, tensor in model.state_dict().items():
            if name.endswith("q_norm.weight"):
                tensor.mul_(0.2)


def write(case: Case, folder: Path) -> list[int]:
    """Write the checkpoint in bfloat16 and return its tokenizer's ids for TEXT."""
    keys = {"model_type": case.model_type} | case.config
    if case.wrapper is not None:
        keys = {"model_type": case.model_type.removesuffix("_text"), "text_config": keys} | case.wrapper
    torch.manual_seed(0)
    model = model_class(case).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(keys)))
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(
        folder, max_shard_size=case.shard_bytes, save_original_format=not case.stacked
    )
    if case.as_published:
        (folder / "config.json").write_text(json.dumps(keys))
    return write_tokenizer(case.tokenizer, folder)


def model_class(case: Case) -> Any:
    is_text = case.wrapper is None
    return transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText


if __name__ == "__main__":
    if len(sys.argv) != 3 or sys.argv[1] not in CASES:
        sys.exit(f"{__doc__}\nCases: {', '.join(CASES)}")
    write(CASES[sys.argv[1]], Path(sys.argv[2]))
