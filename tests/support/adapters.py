"""Random LoRA adapters as PEFT saves them, and checkpoints with one merged in by plain NumPy."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

from stretto.store.checkpoint import Checkpoint


def tensors_of(checkpoint):
    return {
        name: each.values() for name, each in Checkpoint.in_folder(checkpoint).tensors().items()
    }


def write_adapter(
    folder, checkpoint, seed=0, *, targets=("_proj",), ranks=None, more=None, **config
):
    """An adapter of rank 4 for the matrices whose module ends in one of `targets`.

    `ranks` gives other ranks by the end of a module's name, and `more` changes its tensors. It
    returns each module's B @ A.
    """
    rng, ranks = np.random.default_rng(seed), ranks or {}
    tensors, products = {}, {}
    for name, weight in sorted(tensors_of(checkpoint).items()):
        module = name.removesuffix(".weight")
        if weight.ndim == 2 and module.endswith(targets) and ".experts." not in module:
            outputs, inputs = weight.shape[::-1] if config.get("fan_in_fan_out") else weight.shape
            rank = next((rank for end, rank in ranks.items() if module.endswith(end)), 4)
            a = rng.standard_normal((rank, inputs), np.float32) / rank**0.5
            b = rng.standard_normal((outputs, rank), np.float32) * weight.std() * 0.15
            a, b = (each.astype("f2").astype("f4") for each in (a, b))  # as they are run
            tensors[f"base_model.model.{module}.lora_A.weight"] = a
            tensors[f"base_model.model.{module}.lora_B.weight"] = b
            products[module] = (b @ a).T if config.get("fan_in_fan_out") else b @ a
    tensors = {name: each for name, each in (tensors | (more or {})).items() if each is not None}
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    stated = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "rank_pattern": ranks}
    stated |= {"target_modules": list(targets), "base_model_name_or_path": str(checkpoint)}
    (folder / "adapter_config.json").write_text(json.dumps(stated | config))
    return products


def write_merged(folder, checkpoint, changes):
    """A copy of the checkpoint, with `changes` added to the matrices of their modules."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.gguf"))
    tensors = tensors_of(checkpoint)
    for module, change in changes.items():
        tensors[f"{module}.weight"] = np.ascontiguousarray(tensors[f"{module}.weight"] + change)
    save_file(tensors, folder / "model.safetensors")
    return folder
