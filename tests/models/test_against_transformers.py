"""Tiny models that transformers itself makes. experiments/language/parity.py checks the published
ones.
"""

import jax
import numpy as np
import pytest

import jaxdp
from tests.models.checkpoints import COMMON, CONFIGS, write_tokenizer

torch, transformers, peft = (
    pytest.importorskip(name, reason="needs [bench]") for name in ("torch", "transformers", "peft")
)

TOKENS = np.random.default_rng(0).integers(257, size=(2, 40))
LLAMA3 = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False}),
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("llama", {"head_dim": 16, "rope_scaling": {"rope_type": "llama3", **LLAMA3}}),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}),
    ],
)
def test_logits_match_before_and_after_an_export(tmp_path, family, changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, initializer_range=0.3, **COMMON, **CONFIGS[family], **changes
    )
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    theirs.save_pretrained(tmp_path / "base")
    write_tokenizer(tmp_path / "base")
    ours = jaxdp.load_language_model(tmp_path / "base", lora_rank=2)
    start, random = ours.init(jax.random.key(0)), np.random.default_rng(0)
    tuned = jax.tree.map(
        lambda leaf: np.float32(leaf + 0.1 * random.normal(size=leaf.shape)), start
    )
    ours.export(tmp_path, tuned)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for params, model in (start, theirs), (tuned, merged), (tuned, adapted):
        expected = model(torch.tensor(TOKENS)).logits.detach()
        np.testing.assert_allclose(
            jax.jit(ours.logits)(params, TOKENS, *ours.frozen), expected, atol=1e-4
        )
