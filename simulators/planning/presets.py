"""The sizes of well-known models, from their papers and their published configurations."""

from typing import Any

_GPT = {"vocabulary": 50_257, "tied": True}
_LLAMA_2 = {"gated": True, "vocabulary": 32_000, "sequence": 4096}
_LLAMA_3 = {"gated": True, "vocabulary": 128_256, "sequence": 8192, "kv_heads": 8}
_MIXTRAL = {**_LLAMA_2, "kv_heads": 8, "experts": 8, "top_k": 2}


def _sizes(layers: int, width: int, heads: int, ffn_width: int | None = None) -> dict[str, Any]:
    return {"layers": layers, "width": width, "heads": heads, "ffn_width": ffn_width}


PRESETS: dict[str, dict[str, Any]] = {
    "gpt2": _sizes(12, 768, 12) | _GPT | {"sequence": 1024},
    "gpt2-xl": _sizes(48, 1600, 25) | _GPT | {"sequence": 1024},
    "gpt3-175b": _sizes(96, 12_288, 96) | _GPT | {"vocabulary": 51_200},  # as padded
    "llama2-7b": _sizes(32, 4096, 32, 11_008) | _LLAMA_2,
    "llama2-13b": _sizes(40, 5120, 40, 13_824) | _LLAMA_2,
    "llama2-70b": _sizes(80, 8192, 64, 28_672) | _LLAMA_2 | {"kv_heads": 8},
    "llama3-8b": _sizes(32, 4096, 32, 14_336) | _LLAMA_3,
    "llama3-70b": _sizes(80, 8192, 64, 28_672) | _LLAMA_3,
    "llama3-405b": _sizes(126, 16_384, 128, 53_248) | _LLAMA_3,
    "mixtral-8x7b": _sizes(32, 4096, 32, 14_336) | _MIXTRAL,
    "mixtral-8x22b": _sizes(56, 6144, 48, 16_384) | _MIXTRAL | {"vocabulary": 32_768},
}
