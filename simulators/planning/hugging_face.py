"""Reading a model's sizes from a Hugging Face `config.json`."""

import json
import re
from collections.abc import Iterator
from typing import Any

from simulators import context, fileio
from simulators.errors import InvalidFormat, SimulatorWarning

MOST_BYTES = 2**20
LONGEST_DEFAULT_SEQUENCE = 8192  # models are trained on about that, and lengthened at the end

KEYS = {  # each size, and the names that the families of models give it
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "width": ("hidden_size", "n_embd", "n_embed", "d_model"),
    "heads": ("num_attention_heads", "n_head", "n_heads", "num_heads"),
    "vocabulary": ("vocab_size",),
    "kv_heads": ("num_key_value_heads", "n_head_kv"),
    "head_dim": ("head_dim",),
    "ffn_width": ("moe_intermediate_size", "intermediate_size", "n_inner", "ffn_dim"),
    "sequence": ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length"),
    "experts": ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"),
    "top_k": ("num_experts_per_tok", "moe_k"),
}
REQUIRED = "layers", "width", "heads", "vocabulary"
ACTIVATION_KEYS = "hidden_act", "hidden_activation", "activation_function"
NOT_MODELLED = {
    "kv_lora_rank": "latent attention",
    "n_shared_experts": "shared experts",
    "shared_expert_intermediate_size": "shared experts",
    "first_k_dense_replace": "dense layers among those with experts",
    "is_encoder_decoder": "an encoder",
    "vision_config": "a vision encoder",
}


def read(path: fileio.PathLike, changes: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the `Transformer` that the file describes, with the changes."""
    file = fileio.locate(path)
    file = file / "config.json" if file.is_dir() else file
    config = _parsed(file)
    sizes: dict[str, Any] = {}
    for size, keys in KEYS.items():
        if key := next((key for key in keys if config.get(key) is not None), None):
            if type(config[key]) is not int:
                raise InvalidFormat(f"{file}: {key} must be a whole number, not {config[key]!r}.")
            sizes[size] = config[key]
        elif size in REQUIRED and size not in changes:
            raise InvalidFormat(
                f"{file} has no {keys[0]}. If it is a language model's config.json that leaves "
                f"that to a default, add the key, or give {size}= to Transformer.from_config."
            )
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        sizes["kv_heads"] = 1
    elif "num_kv_heads" in config:
        sizes["kv_heads"] = config["num_kv_heads"]
    if "sequence" in sizes:
        sizes["sequence"] = min(sizes["sequence"], LONGEST_DEFAULT_SEQUENCE)
    _warn_of_the_rest(file, config)
    family = str(config.get("model_type", "transformer"))
    # No key says whether the MLP is gated. Those with SiLU are, and so is Gemma's, with GELU.
    # Where the activation is left out, RMSNorm is the sign of Llama's design.
    activations = {str(config[key]).strip().lower() for key in ACTIVATION_KEYS if config.get(key)}
    gated = bool(activations & {"silu", "swish", "swiglu"}) or family.startswith("gemma")
    gated = gated if activations else gated or "rms_norm_eps" in config
    # A file leaves out what equals the library's default, which is to tie.
    tied = config.get("tie_word_embeddings", family not in ("llama", "mistral", "mixtral"))
    return sizes | {"gated": gated, "tied": tied, "name": family} | changes


def _parsed(file: fileio.PathLike) -> dict[str, Any]:
    """Return the file's keys. Those of a model that also sees are nested in `text_config`."""
    if len(data := fileio.read(file, MOST_BYTES + 1)) > MOST_BYTES:
        raise InvalidFormat(f"{file} has over 1 MiB, which is too much for a config.json.")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidFormat(f"{file} is not JSON: {error}.") from None
    if not isinstance(config, dict):
        raise InvalidFormat(f"{file} holds a {type(config).__name__}, and not a model's settings.")
    return config | text if isinstance(text := config.get("text_config"), dict) else config


def _warn_of_the_rest(file: fileio.PathLike, config: dict[str, Any]) -> None:
    found = dict.fromkeys(what for key, what in NOT_MODELLED.items() if config.get(key))
    if config.get("sliding_window") and config.get("use_sliding_window", True):
        found["a sliding window"] = None
    read_keys = {key for keys in KEYS.values() for key in keys} | set(NOT_MODELLED)
    sizes = {key for key, value in _leaves(config) if type(value) is int and value > 1} - read_keys
    if unread := sorted(key for key in sizes if re.search("moe|expert|mamba", key)):
        found[f"layers with {', '.join(unread)}"] = None
    if found:
        context.warn(
            SimulatorWarning,
            f"{file} describes {' and '.join(found)}, which the planner leaves out. It times plain "
            "blocks of these sizes with full attention.",
        )


def _leaves(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the settings, with those of a table such as "ffn_config" under dotted names."""
    for key, value in config.items():
        if isinstance(value, dict) and key != "text_config":
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value
