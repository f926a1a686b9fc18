"""A Llama model with random Q4_0 weights, for timing a device without a download."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from stretto.backends.gpu.diagnostics import random_matrix
from stretto.formats.constants import TokenType
from stretto.formats.held_file import HeldFile
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import ModelFile, Tensor
from stretto.formats.weights import FORMATS


@dataclass(frozen=True)
class LlamaShape:
    """The sizes of a Llama model whose every head has keys and values of its own."""

    name: str
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    vocab_size: int


LLAMA_2_7B = LlamaShape("Llama 2 7B", 32, 4096, 11008, 32, 32000)
MINIATURE = LlamaShape("a miniature Llama", 2, 256, 352, 2, 512)  # for a GPU that is emulated


def _metadata(shape: LlamaShape) -> dict[str, Any]:
    tokens = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens |= {f"w{number}": TokenType.NORMAL for number in range(shape.vocab_size - len(tokens))}
    return {
        "general.architecture": "llama",
        "general.name": shape.name,
        "llama.block_count": shape.layers,
        "llama.context_length": 4096,
        "llama.embedding_length": shape.hidden_size,
        "llama.feed_forward_length": shape.intermediate_size,
        "llama.attention.head_count": shape.heads,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(tokens),
        "tokenizer.ggml.token_type": list(map(int, tokens.values())),
    }


def random_llama(folder: Path, shape: LlamaShape) -> ModelFile:
    """The model, with its bytes in `folder`.

    All matrices start at the same byte of one file, which is only as large as the largest of them.
    A device still holds, and reads, a copy of its own for each.
    """
    hidden, intermediate = shape.hidden_size, shape.intermediate_size
    blocks = random_matrix(folder, FORMATS["Q4_0"], max(shape.vocab_size, intermediate), hidden)
    # The matrices' values are of the order of 1, so the norms' weights keep the activations so.
    norm_path = folder / "norm"
    np.full(hidden, hidden**-0.5, np.float32).tofile(norm_path)
    norm = Tensor("norm", (hidden,), FORMATS["F32"], HeldFile(norm_path), 0)

    def matrix(rows: int, columns: int) -> Tensor:
        return replace(blocks, shape=(rows, columns))

    layer = {
        "attn_norm": norm,
        **{f"attn_{name}": matrix(hidden, hidden) for name in ("q", "k", "v", "output")},
        "ffn_norm": norm,
        "ffn_gate": matrix(intermediate, hidden),
        "ffn_up": matrix(intermediate, hidden),
        "ffn_down": matrix(hidden, intermediate),
    }
    table = matrix(shape.vocab_size, hidden)
    stems = {"token_embd": table, "output_norm": norm, "output": table}
    for number in range(shape.layers):
        stems |= {f"blk.{number}.{stem}": tensor for stem, tensor in layer.items()}
    tensors = [replace(tensor, name=f"{stem}.weight") for stem, tensor in stems.items()]
    return ModelFile(
        blocks.path,
        Metadata(shape.name, _metadata(shape)),
        {tensor.name: tensor for tensor in tensors},
        (blocks.file, norm.file),
    )
