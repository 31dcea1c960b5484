"""Opacus on the same GPT-2, from transformers, in full and with peft's adapters."""

from typing import Any

import peft
import torch
import transformers
from contenders import Contender
from opacus_contender import make_step
from workloads import NOISE_MULTIPLIER, Workload


class _Twin(torch.nn.Module):
    def __init__(self, name: str, work: Workload, rank: int | None, tied: bool) -> None:
        super().__init__()
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0
        )
        # Opacus has fast rules for Linear, and none for GPT-2's transposed twin of it.
        for path, layer in list(model.named_modules()):
            if type(layer).__name__ == "Conv1D":
                linear = torch.nn.Linear(*layer.weight.shape)
                linear.weight.data = layer.weight.data.T.contiguous()
                linear.bias.data = layer.bias.data
                model.set_submodule(path, linear)
        if not tied:
            model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
        if rank:
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=rank, target_modules=["c_attn", "c_proj", "c_fc"])
            )
        self.model, self.work = model.train(), work

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        # Opacus needs a row of positions for each example.
        positions = torch.arange(tokens.shape[1]).repeat(len(tokens), 1)
        return self.model(tokens.long(), position_ids=positions, use_cache=False).logits


def opacus(name: str, work: Workload, rank: int | None, ghost: bool) -> Contender:
    untied = ghost and not rank
    step = make_step(_Twin(name, work, rank, tied=not untied), ghost, NOISE_MULTIPLIER, "cpu")
    return Contender(
        step, None, None, note="refuses tied weights: timed untied" if untied else None
    )
