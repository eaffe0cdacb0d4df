"""Models' sizes, against their makers' counts and against Hugging Face's own models."""

import json

import numpy as np
import pytest

from simulators.errors import FileError, InvalidFormat, InvalidShape, SimulatorWarning
from simulators.planning import Transformer

LLAMA = {
    "model_type": "llama",
    "hidden_act": "silu",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "vocab_size": 128256,
}
FAMILIES = """llama mistral mixtral qwen2 qwen3 qwen3_moe gemma gemma2 gpt2 gpt_neox opt bloom
falcon phi3 olmo2 mpt gpt_bigcode starcoder2 gptj"""


def read(folder, config, **changes):
    (folder / "config.json").write_text(json.dumps(config))
    return Transformer.from_config(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("gpt2", 0.124),
        ("gpt2-xl", 1.558),
        ("gpt3-175b", 174.6),
        ("llama2-7b", 6.738),
        ("llama2-13b", 13.016),
        ("llama2-70b", 68.977),
        ("Llama-3-8B", 8.030),
        ("llama3-70b", 70.554),
        ("llama3-405b", 405.85),
        ("mixtral-8x7b", 46.703),
        ("mixtral-8x22b", 140.63),
    ],
)
def test_a_preset_has_the_size_that_its_makers_give(name, billions):
    assert Transformer.preset(name).parameters / 1e9 == pytest.approx(billions, rel=0.005)


def test_a_config_gives_the_preset_however_it_is_saved(tmp_path):
    wanted = Transformer.preset("llama3-8b")
    assert read(tmp_path, LLAMA) == Transformer.from_config(tmp_path) == wanted
    assert read(tmp_path, LLAMA, sequence=32768).sequence == 32768
    assert read(tmp_path, {"text_config": LLAMA}) == wanted
    for encoding in ("utf-8-sig", "utf-16"):
        text = json.dumps(LLAMA, indent=2).replace("\n", "\r\n")
        (tmp_path / "config.json").write_bytes(text.encode(encoding))
        assert Transformer.from_config(tmp_path) == wanted


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::simulators.errors.SimulatorWarning")
@pytest.mark.parametrize(
    "family",
    FAMILIES.split(),
)
def test_a_config_counts_as_many_weights_as_the_real_model(family, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.AutoConfig.for_model(family)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config)
    counted = Transformer.from_config(tmp_path).parameters
    assert counted == pytest.approx(real.num_parameters(), rel=0.015)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "is not JSON"),
        ("[1]", "holds a list"),
        ('{"hidden_size": 64}', "has no num_hidden_layers"),
        (json.dumps(LLAMA | {"hidden_size": "big"}), "hidden_size must be a whole number"),
        (" " * 2**21, "over 1 MiB"),
    ],
    ids=range(5),
)
def test_a_bad_config_is_named_with_its_fault(content, complaint, tmp_path):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(InvalidFormat, match=f"config.json.*{complaint}"):
        Transformer.from_config(tmp_path)


def test_a_missing_config_is_named(tmp_path):
    with pytest.raises(FileError, match=r"config\.json"):
        Transformer.from_config(tmp_path)


def test_a_change_supplies_what_a_config_lacks_and_defaults_follow_it(tmp_path):
    lacking = {key: value for key, value in LLAMA.items() if key != "vocab_size"}
    assert read(tmp_path, lacking, vocabulary=128_256) == Transformer.preset("llama3-8b")
    assert read(tmp_path, LLAMA | {"hidden_act": None, "rms_norm_eps": 1e-5}).gated
    wider = Transformer.preset("gpt2", width=1536, heads=24)
    assert (wider.kv_heads, wider.ffn_width) == (24, 6144)


def test_numpys_small_integers_do_not_overflow():
    model = Transformer.preset("mixtral-8x7b", experts=np.int32(8), head_dim=np.int32(128))
    assert model.parameters == Transformer.preset("mixtral-8x7b").parameters


def test_unknown_sizes_of_experts_give_a_warning(tmp_path):
    with pytest.warns(SimulatorWarning, match="ffn_config.moe_num_experts, interleave_moe_layer"):
        read(
            tmp_path, LLAMA | {"ffn_config": {"moe_num_experts": 4}, "interleave_moe_layer_step": 2}
        )


def test_what_is_not_modelled_gives_a_warning(tmp_path):
    with pytest.warns(SimulatorWarning, match="latent attention and a sliding window"):
        read(tmp_path, LLAMA | {"kv_lora_rank": 512, "sliding_window": 4096})


@pytest.mark.parametrize(
    ("sizes", "complaint"),
    [
        ({"layers": 0}, "layers must be 1 or more"),
        ({"layers": 10**6}, "1,024 layers"),
        ({"kv_heads": 3}, "3"),
        ({"experts": 2, "top_k": 3}, "top_k=3 of 2"),
    ],
)
def test_impossible_sizes_are_refused(sizes, complaint):
    with pytest.raises(InvalidShape, match=complaint):
        Transformer(**{"layers": 2, "width": 64, "heads": 4} | sizes)
