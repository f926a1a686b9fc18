"""Priming the n-gram drafter: the model answers built-in prompts, and its answers are counted."""

import queue
import time
from contextlib import suppress
from itertools import count

from stretto.base.errors import StrettoError
from stretto.bench.priming_prompts import PROMPTS
from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.engine.request import Event, Request
from stretto.speculation.counts import NgramCounts, as_text
from stretto.speculation.priming import new_counts

# More would add little, and reading the counts would delay every start.
MAX_TOKENS = 32_768
BATCH = 16  # prompts at a time. So many rows are bound by arithmetic, on most processors.
_ANSWER_TOKENS = 256
# The first answer to each prompt is greedy. Later ones are sampled, so that they differ.
_LATER_TEMPERATURE = 0.8


def prime(chat: ChatModel, seconds: float) -> tuple[NgramCounts, int]:
    """Generate for about so many seconds. Returns the counts, and the number of tokens in them."""
    counts = new_counts()
    tokens = 0
    deadline = time.monotonic() + seconds
    for first in count(0, BATCH):
        requests = [_request(chat, number) for number in range(first, first + BATCH)]
        answers = _answers(chat, requests, deadline)
        for request, answer in zip(requests, answers, strict=True):
            context = request.prompt[-counts.lengths[-1] :]
            counts.add(as_text([*context, *answer]), len(context))
            tokens += len(answer)
        if tokens >= MAX_TOKENS or time.monotonic() >= deadline or not any(answers):
            break
    return counts, tokens


def _request(chat: ChatModel, number: int) -> Request:
    repeat, index = divmod(number, len(PROMPTS))
    options = {
        "max_tokens": _ANSWER_TOKENS,
        "temperature": _LATER_TEMPERATURE if repeat else 0,
        "seed": number,
    }
    messages = [{"role": "user", "content": PROMPTS[index]}]
    return chat.prepare(Conversation(messages, options)).request


def _answers(chat: ChatModel, requests: list[Request], deadline: float) -> list[list[int]]:
    """The answers' tokens, as far as they have come at the deadline."""
    events: queue.SimpleQueue[tuple[int, Event]] = queue.SimpleQueue()
    answers: list[list[int]] = [[] for _ in requests]
    unfinished = len(requests)
    generations = chat.model.engine.submit(requests, lambda *event: events.put(event))
    try:
        with suppress(queue.Empty):
            while unfinished and (seconds_left := deadline - time.monotonic()) > 0:
                index, event = events.get(timeout=seconds_left)
                if isinstance(event, StrettoError):
                    raise event
                answers[index] += event.tokens
                unfinished -= event.completion is not None
    finally:
        for generation in generations:
            generation.cancel()
    return answers
