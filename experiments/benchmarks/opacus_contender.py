"""Opacus, with per-example gradients from hooks and with ghost clipping."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from contenders import Contender
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPTensorFastGradientClipping
from torch_models import Twin, contiguous
from workloads import LEARNING_RATE, NOISE_MULTIPLIER, Workload

warnings.filterwarnings("ignore", "Full backward hook is firing")


def opacus(work: Workload, ghost: bool) -> Contender:
    on_gpu = jax.default_backend() == "gpu"
    if on_gpu and not torch.cuda.is_available():
        raise ImportError("this PyTorch has no GPU support")
    untied = ghost and work.name == "gpt"
    device = "cuda" if on_gpu else "cpu"
    step = make_step(Twin(work, tied=not untied).to(device), ghost, NOISE_MULTIPLIER, device)

    def clipped_sum() -> Any:
        twin = Twin(work).to(device)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            make_step(twin, ghost, 0.0, device)()
        return twin.as_flax(lambda parameter: parameter.grad * work.batch_size)

    temporary = None  # PyTorch keeps no such figure on a CPU
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        temporary = torch.cuda.max_memory_allocated() - before
    if untied:
        return Contender(
            step, None, temporary, note="refuses tied weights: timed untied, sum not comparable"
        )
    return Contender(step, None, temporary, clipped_sum)


def make_step(twin: Any, ghost: bool, noise_multiplier: float, device: str) -> Callable[[], None]:
    work = twin.work
    inputs, labels = (torch.tensor(np.array(array), device=device) for array in work.batch)
    inputs = contiguous(inputs.permute(0, 3, 1, 2)) if inputs.ndim == 4 else inputs
    module = (
        GradSampleModuleFastGradientClipping(twin, max_grad_norm=work.max_norm)
        if ghost
        else GradSampleModule(twin)
    )
    optimizer = (DPOptimizerFastGradientClipping if ghost else DPOptimizer)(
        torch.optim.SGD(module.parameters(), LEARNING_RATE),
        noise_multiplier=noise_multiplier,
        max_grad_norm=work.max_norm,
        expected_batch_size=work.batch_size,
    )

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        logits = module(inputs).flatten(0, -2)
        losses = torch.nn.functional.cross_entropy(
            logits, labels.flatten().long(), reduction="none"
        )
        losses = losses.view(work.batch_size, -1).mean(dim=1)
        (
            DPTensorFastGradientClipping(module, optimizer, losses) if ghost else losses.mean()
        ).backward()
        optimizer.step()
        if device == "cuda":
            torch.cuda.synchronize()

    return step
