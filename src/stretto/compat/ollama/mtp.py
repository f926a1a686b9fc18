"""The head for multi-token prediction that Ollama's files of Qwen3.5 carry under `mtp.`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stretto.compat.ollama.edits import Edits
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS

_LAYER = "mtp.layers.0."
_NAMES = {
    "mtp.fc.weight": "nextn.eh_proj.weight",
    "mtp.pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "mtp.pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "mtp.norm.weight": "nextn.shared_head_norm.weight",
    "mtp.shared_head.norm.weight": "nextn.shared_head_norm.weight",
    "mtp.shared_head.head.weight": "nextn.shared_head_head.weight",
    "mtp.embed_tokens.weight": "nextn.embed_tokens.weight",
    f"{_LAYER}mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
    f"{_LAYER}mlp.experts.down_proj": "ffn_down_exps.weight",
}


@dataclass(frozen=True)
class _PlusOne(Tensor):
    """A stored norm's weights plus 1, as floats. `offset` counts bytes of the result."""

    source: Tensor

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        data = (self.source.values() + np.float32(1)).reshape(-1).view(np.uint8)
        buffer[: self.size] = data[self.offset : self.offset + self.size]


def place_qwen35_head(edits: Edits) -> None:
    """Make the head the block after the model's last, or hide it if it cannot be used in place.

    That is so if it has several layers, or a tensor for each expert: the expert cache needs a
    layer's experts side by side in the file. A head only drafts, so no answer depends on it.
    """
    parts = {name: _name_in_block(name) for name in edits.tensors if name.startswith("mtp.")}
    has_block = any(".nextn." in name for name in edits.tensors)
    if "mtp.fc.weight" not in parts or None in parts.values() or has_block:
        edits.hide("mtp.")
        return
    block = edits.keys.integer("block_count")
    edits.set("block_count", block + 1)
    edits.set("nextn_predict_layers", 1)
    for old, part in parts.items():
        name = f"blk.{block}.{part}"
        edits.rename_tensor(old, name)
        # These norms are as the checkpoint has them, where a norm adds 1 to its weights.
        if name.endswith("norm.weight") and old not in edits.tensors:
            stored = edits.tensors[name]
            edits.tensors[name] = _PlusOne(
                name, stored.shape, FORMATS["F32"], stored.file, 0, stored
            )


def _name_in_block(name: str) -> str | None:
    if name in _NAMES:
        return _NAMES[name]
    if name.startswith(_LAYER) and ".mlp." not in name:
        return name.removeprefix(_LAYER)
    return None
