"""Files and stores as Ollama writes them."""

import hashlib
import json
import re

import gguf
import numpy as np

from stretto.formats.model_file import open_model
from tests.support import tiny

F32 = gguf.GGMLQuantizationType.F32
ENCODERS = ("v.blk.0.attn_q.weight", "v.patch_embd.weight", "a.conv1d.0.weight", "mm.0.weight")


def ollama_file(plain, path, *, architecture=None, keys=None, names=None, values=None, extra=()):
    """A plain file as Ollama's converter would have written it.

    `keys` lie under the architecture's name, and `values` have whole names; None drops one. `names`
    maps patterns of tensors' names to their replacements. `extra` names tensors to add.
    """
    file = open_model(plain)
    old = file.metadata.text("general.architecture")
    new = architecture or old
    own = file.metadata.under(old).unread()
    metadata = {f"{old}.{key}": None for key in own}
    metadata |= {f"{new}.{key}": value for key, value in (own | (keys or {})).items()}
    metadata |= {"general.architecture": new, **(values or {})}
    tensors = {name: (np.ones((2, 8), np.float32), F32) for name in extra}
    for tensor in gguf.GGUFReader(plain).tensors:
        name = tensor.name
        for pattern, replacement in (names or {}).items():
            name = re.sub(pattern, replacement, name)
        tensors.setdefault(tensor.name, None)
        tensors[name] = (tensor.data, tensor.tensor_type)
    return tiny.rewrite(plain, path, metadata, tensors)


def add_model(store, name, file, config=None, **layers):
    """Put a model into a store. `name` is its manifest's path; `layers` are texts or JSON."""

    def layer(kind, data):
        if not isinstance(data, bytes):
            data = (data if isinstance(data, str) else json.dumps(data)).encode()
        digest = hashlib.sha256(data).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        (store / "blobs" / f"sha256-{digest}").write_bytes(data)
        media_type = f"application/vnd.ollama.image.{kind}"
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data)}

    if file is not None:
        layers = {"model": file.read_bytes(), **layers}
    manifest = {
        "schemaVersion": 2,
        "config": layer("config", config or {"model_format": "gguf"}),
        "layers": [layer(kind, data) for kind, data in layers.items()],
    }
    if name.count("/") == 1:
        name = f"registry.ollama.ai/library/{name}"
    path = store / "manifests" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(manifest))
    return path
