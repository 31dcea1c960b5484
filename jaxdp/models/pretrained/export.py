"""Writes folders that transformers and peft load."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util
from safetensors import numpy as safetensors

from jaxdp.models.pretrained.families import Family
from jaxdp.models.pretrained.files import COMPANIONS, read_config


def write_model(folder: Path, source: Path, family: Family, weights: Any) -> None:
    config = {name: value for name, value in read_config(source).items() if name != "torch_dtype"}
    _write_json(folder / "config.json", config | {"dtype": "float32"})
    leaves = traverse_util.flatten_dict(weights).items()
    tensors = {
        family.tensor_name(path): family.orient(path, np.asarray(leaf)) for path, leaf in leaves
    }
    _write_tensors(folder / "model.safetensors", tensors)
    for name in COMPANIONS:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def write_adapter(folder: Path, base: str, family: Family, adapters: Any, rank: int) -> None:
    parts = traverse_util.flatten_dict(adapters)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": sorted({family.in_block[path[1]] for path in parts}),
        "fan_in_fan_out": not family.transposed,
    }
    _write_json(folder / "adapter_config.json", config)
    names = {
        path: f"base_model.model.{family.layer_name(path)}.lora_{path[-1].upper()}.weight"
        for path in parts
    }
    _write_tensors(
        folder / "adapter_model.safetensors",
        {names[path]: np.asarray(parts[path]).T for path in parts},
    )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _write_tensors(path: Path, tensors: dict[str, np.ndarray]) -> None:
    wide = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    safetensors.save_file(wide, path, {"format": "pt", "format_version": "1"})
