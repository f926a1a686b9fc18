"""Kimi's tiktoken.model, as the tokenizer.json that its checkpoints lack."""

import base64

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.store.checkpoint import TIKTOKEN, Checkpoint
from stretto.text.pretokenizers import KIMI_K2
from stretto.text.vocabulary import LETTER_OF_BYTE

# The pattern that cuts words is in the checkpoint's Python code, so only this token reveals it.
_KIMI_TOKEN = "<|im_middle|>"
_MAX_TOKEN_BYTES = 4096  # Finding a token's merges takes time in the square of its length.


def tiktoken_pipeline(checkpoint: Checkpoint) -> Metadata:
    """The checkpoint's tokenizer in the form of tokenizer.json."""
    source = f"{checkpoint.name}/{TIKTOKEN}"
    listed = checkpoint.json("tokenizer_config.json").mapping("added_tokens_decoder")
    added = [
        {**listed.mapping(key).values, "id": int(key)} for key in listed.values if key.isdecimal()
    ]
    if all(token.get("content") != _KIMI_TOKEN for token in added):
        raise ModelError(f"{source} is not Kimi's, so conversion needs a tokenizer.json")
    ranks = _ranks(checkpoint.text(TIKTOKEN) or "", source)
    # tiktoken joins any two neighbours that together are a token, the lowest rank first.
    merges = [
        [token[:cut], token[cut:]]
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    steps = [
        {"type": "Split", "pattern": {"Regex": KIMI_K2}, "behavior": "Isolated"},
        {"type": "ByteLevel", "use_regex": False},
    ]
    pipeline = {
        "added_tokens": added,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "model": {"vocab": ranks, "merges": merges, "ignore_merges": True},
    }
    return Metadata(source, pipeline)


def _ranks(text: str, source: str) -> dict[str, int]:
    """Each token, with a letter for each of its bytes, and its rank, which is also its id."""
    ranks = {}
    for line in filter(None, text.splitlines()):
        try:
            encoded, rank = line.split()
            token = base64.b64decode(encoded, validate=True)
            ranks[token.decode("latin-1").translate(LETTER_OF_BYTE)] = int(rank)
        except ValueError:
            raise ModelError(f"{source}: {line!r:.60} is not a token and its rank") from None
        if len(token) > _MAX_TOKEN_BYTES:
            raise ModelError(f"{source} has a token of over {_MAX_TOKEN_BYTES} bytes")
    return ranks
