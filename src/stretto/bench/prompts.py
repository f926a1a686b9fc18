"""Timing real prompts with and without speculative decoding, whose answers must be equal.

Each prompt is answered only once by each model, so that no drafter has seen its answer before.
"""

import logging
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, Field

from stretto.base import documents
from stretto.base.documents import Document
from stretto.base.errors import InputError, StrettoError
from stretto.base.files import read_text
from stretto.bench.speed import REPORT_VERSION
from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.chat.settings import ChatSettings
from stretto.engine.request import Completion
from stretto.runtime.model import Model

log = logging.getLogger(__name__)

_WARM_UP_TOKENS = 8
_JSON_START = re.compile(r"\s*(\{|\[\s*\{)")  # A list of objects is refused, not taken as text.


class Prompt(Document):
    """One line of a prompts file. Prompts of one `kind` are reported together."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt: str
    kind: str = Field(default="all", strict=False)


def read_prompts(path: Path) -> list[Prompt]:
    """Read a file whose lines are each plain text, or JSON as in {"prompt": ..., "kind": ...}."""
    prompts = []
    lines = re.split("[\r\n]", read_text(path))
    has_json = any(map(_JSON_START.match, lines))
    for number, line in enumerate(lines, 1):
        source = f"{path}, line {number}"
        if _JSON_START.match(line):
            data = documents.parse(line, source)
        else:
            data = {"prompt": line}
            if has_json and line.strip():
                log.warning("%s is not JSON like other lines, so it is a prompt as it is", source)
        entry = documents.validate(Prompt, data, source)
        if entry.prompt.strip():
            prompts.append(entry)
    if not prompts:
        raise InputError(f"{path} has no prompts")
    return prompts


def compare(
    plain: Model, speculative: Model, prompts: Sequence[Prompt], options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Let the two models take turns on all prompts, and then yield a result for each kind."""
    if plain.plan.residency != speculative.plan.residency:
        raise InputError(
            "the two copies of the model would hold different parts of it in memory; "
            "set --moe-expert-cache-size"
        )
    options = options | {"seed": options["seed"] or 0, "cache_prompt": False}
    for model in (plain, speculative):
        _answer(model, "Hello", options | {"max_tokens": _WARM_UP_TOKENS})
    plain_answers = defaultdict(list)
    speculative_answers = defaultdict(list)
    for entry in prompts:
        expected = _answer(plain, entry.prompt, options)
        answer = _answer(speculative, entry.prompt, options)
        if answer.tokens != expected.tokens:
            raise StrettoError(
                f"speculation changed the answer to {entry.prompt!r:.80}; please report this bug"
            )
        plain_answers[entry.kind].append(expected)
        speculative_answers[entry.kind].append(answer)
    draft = speculative.plan.draft
    for kind in plain_answers:
        yield {
            "report_version": REPORT_VERSION,
            "model_filename": str(plain.file.path),
            "spec_type": speculative.settings.speculation.spec_type,
            "model_draft": str(draft.network.file.path) if draft else "",
            "n_threads": plain.plan.threads,
            "kind": kind,
            **_figures(plain_answers[kind], speculative_answers[kind]),
            "type_k": plain.settings.lossy.cache_type_k,
            "type_v": plain.settings.lossy.cache_type_v,
        }


def _answer(model: Model, prompt: str, options: dict[str, Any]) -> Completion:
    messages = [{"role": "user", "content": prompt}]
    request = ChatModel(model, ChatSettings()).prepare(Conversation(messages, options)).request
    return model.engine.complete(request)


def _figures(plain: list[Completion], speculative: list[Completion]) -> dict[str, Any]:
    speedups = [
        fast.timings.predicted_per_second / slow.timings.predicted_per_second
        for slow, fast in zip(plain, speculative, strict=True)
        if slow.timings.predicted_per_second  # An answer of one token has no decode speed.
    ]
    return {
        "prompts": len(plain),
        "tokens": sum(len(answer.tokens) for answer in speculative),
        "plain_ts": _decode_speed(plain),
        "speculative_ts": _decode_speed(speculative),
        "speedup": _decode_speed(speculative) / _decode_speed(plain) if speedups else 1.0,
        "least_speedup": min(speedups, default=1.0),
        "draft_n": sum(answer.timings.draft_n for answer in speculative),
        "draft_n_accepted": sum(answer.timings.draft_n_accepted for answer in speculative),
    }


def _decode_speed(answers: list[Completion]) -> float:
    """All answers' tokens over all their time, which is their mean speed weighted by time."""
    speeds = [answer.timings.predicted_per_second for answer in answers]
    times = [answer.timings.predicted_ms for answer in answers]
    return statistics.fmean(speeds, times) if any(times) else 0.0
