"""Real prompts with and without speculation. Each is seen once, and the answers must be equal."""

import json
from collections.abc import Iterator
from typing import Any

from stretto.base.errors import InputError, StrettoError
from stretto.bench.speed import REPORT_VERSION
from stretto.engine.request import Completion
from stretto.runtime.model import Model


def parse_prompts(text: str, source: str) -> list[tuple[str, str]]:
    """Each line is {"prompt": ..., "kind": ...} or plain text. Returns (kind, prompt) pairs."""
    prompts = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            entry = json.loads(line) if line.lstrip().startswith("{") else {"prompt": line}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{source}, line {number}, is not valid JSON: {error}") from None
        if not isinstance(entry.get("prompt"), str):
            raise InputError(f'{source}, line {number}, has no "prompt"')
        if entry["prompt"].strip():
            prompts.append((str(entry.get("kind", "all")), entry["prompt"]))
    if not prompts:
        raise InputError(f"{source} has no prompts")
    return prompts


def _answer(model: Model, prompt: str, options: dict[str, Any]) -> Completion:
    request = model.chat_request(
        [{"role": "user", "content": prompt}], model.defaults.changed(options)
    )
    return model.engine.complete(request)


def _speed(answers: list[Completion]) -> float:
    seconds = sum(done.timings.predicted_ms for done in answers)
    return sum(d.timings.predicted_per_second * d.timings.predicted_ms for d in answers) / seconds


def compare(
    plain: Model, drafting: Model, prompts: list[tuple[str, str]], options: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """A result for each kind of prompt, once the two models have taken turns on all of them."""
    if plain.plan.residency != drafting.plan.residency:
        raise InputError("two copies of the model do not fit alike; set --moe-expert-cache-size")
    options = options | {"seed": options["seed"] or 0, "cache_prompt": False}
    answers: dict[str, list[tuple[Completion, Completion]]] = {}
    for model in (plain, drafting):
        _answer(model, "Hello", options | {"max_tokens": 8})
    for kind, prompt in prompts:
        pair = _answer(plain, prompt, options), _answer(drafting, prompt, options)
        if pair[0].tokens != pair[1].tokens:
            raise StrettoError(
                f"speculation changed the answer to {prompt!r:.80}: please report it"
            )
        answers.setdefault(kind, []).append(pair)
    for kind, pairs in answers.items():
        slow, fast = map(list, zip(*pairs, strict=True))
        ratios = [_speed([b]) / _speed([a]) for a, b in pairs if _speed([a])]
        yield {
            "report_version": REPORT_VERSION,
            "model_filename": str(plain.file.path),
            "spec_type": drafting.settings.speculation.spec_type,
            "model_draft": str(drafting.settings.speculation.model_draft or ""),
            "n_threads": plain.plan.threads,
            "kind": kind,
            "prompts": len(pairs),
            "tokens": sum(len(done.tokens) for done in fast),
            "plain_ts": _speed(slow),
            "speculative_ts": _speed(fast),
            "speedup": _speed(fast) / _speed(slow) if ratios else 1.0,
            "least_speedup": min(ratios, default=1.0),
            "draft_n": sum(done.timings.draft_n for done in fast),
            "draft_n_accepted": sum(done.timings.draft_n_accepted for done in fast),
        }
