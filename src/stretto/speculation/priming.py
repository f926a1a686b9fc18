"""The file of n-gram counts that `stretto calibrate --drafts` makes from the model's own text.

Behind its checksum, the file has a line of JSON and then four arrays of 32-bit integers: each
context's total, the end of each context's followers, those followers as (token, count), and the
contexts' tokens. Reading builds only an index of the contexts, so a model's start stays quick.
"""

import hashlib
import json
import logging
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stretto.base.files import cache_folder, read_checked, write_checked
from stretto.formats.model_file import ModelFile
from stretto.speculation.counts import Followers, NgramCounts
from stretto.speculation.ngram import PRIMED_LENGTHS

log = logging.getLogger(__name__)

PRIMING_VERSION = 1

_SEPARATOR = chr(sys.maxunicode)  # between contexts. No vocabulary has a token of that number.
_WORD = np.dtype("<u4")


class Priming:
    """Stored counts, in the form that `NgramCounts` starts from."""

    def __init__(self, header: dict[str, int], common: Followers, words: NDArray[np.uint32]):
        count = header["contexts"]
        self.common = common
        self._totals = words[:count]
        self._bounds = np.concatenate([[0], words[count : 2 * count]])
        end = 2 * count + 2 * int(self._bounds[-1])
        self._pairs = words[2 * count : end].reshape(-1, 2)
        contexts = words[end:].tobytes().decode("utf-32-le", "surrogatepass").split(_SEPARATOR)
        self._index = dict(zip(contexts, range(count), strict=True))

    def followers(self, context: str) -> Followers | None:
        index = self._index.get(context)
        if index is None:
            return None
        pairs = self._pairs[self._bounds[index] : self._bounds[index + 1]].tolist()
        return Followers(int(self._totals[index]), tuple(map(tuple, pairs)))


def priming_path(file: ModelFile) -> Path:
    """Where a model's counts lie. Its quantisations share them, wherever their files are."""
    keys = file.metadata
    facts = (keys.get("general.architecture"), keys.get("general.name"), file.parameters)
    digest = hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
    return cache_folder() / "drafts" / f"{digest[:32]}.counts"


def _vocabulary_digest(file: ModelFile) -> str:
    tokens = "\0".join(file.metadata.items("tokenizer.ggml.tokens", str))
    return hashlib.sha256(tokens.encode(errors="surrogatepass")).hexdigest()


def new_counts() -> NgramCounts:
    return NgramCounts(PRIMED_LENGTHS)


def write_priming(file: ModelFile, counts: NgramCounts) -> Path:
    """Store counts for a model, in place of any earlier ones."""
    table = {context: each for context, each in counts.young.items() if _SEPARATOR not in context}
    header = {
        "version": PRIMING_VERSION,
        "vocabulary": _vocabulary_digest(file),
        "contexts": len(table),
        "common": counts.common,
    }
    arrays = (
        [each.total for each in table.values()],
        np.cumsum([len(each.listed) for each in table.values()]),
        [pair for each in table.values() for pair in each.listed],
    )
    parts = [json.dumps(header).encode() + b"\n"]
    parts += [np.array(array, _WORD).tobytes() for array in arrays]
    parts.append(_SEPARATOR.join(table).encode("utf-32-le", "surrogatepass"))
    path = priming_path(file)
    write_checked(path, b"".join(parts))
    return path


def read_priming(file: ModelFile) -> Priming | None:
    """A model's stored counts, if it has any. A file that cannot be used costs one warning."""
    path = priming_path(file)
    problem = "is damaged, or was made for another model"
    try:
        if not path.exists():
            return None
        line, _, data = (read_checked(path) or b"").partition(b"\n")
        header = json.loads(line)
        if header["version"] != PRIMING_VERSION:
            problem = "is from another release of Stretto"
        elif header["vocabulary"] != _vocabulary_digest(file):
            problem = "was made for another vocabulary"
        else:
            total, listed = header["common"]
            common = Followers(total, tuple(map(tuple, listed)))
            return Priming(header, common, np.frombuffer(data, _WORD))
    except OSError:
        return None  # The cache folder cannot be searched.
    except (ValueError, LookupError, TypeError):
        pass
    log.warning("%s %s, so it is ignored; `stretto calibrate --drafts` replaces it", path, problem)
    return None
