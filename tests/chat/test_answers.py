"""The way from the engine's events to a caller's updates, with a scripted engine."""

import asyncio
from types import SimpleNamespace

from stretto.base.options import Options
from stretto.chat.async_answers import AsyncAnswers
from stretto.chat.prepared import Prepared
from stretto.engine.request import Piece, Request


class ScriptedEngine:
    def check_process(self):
        pass

    def submit(self, requests, sink, pause):
        self.send = lambda text: sink(0, Piece(text, [1]))
        return [SimpleNamespace(cancel=lambda: None)]


def test_a_token_that_was_held_back_is_sent_without_waiting_for_the_next():
    async def stream():
        engine = ScriptedEngine()
        answers = AsyncAnswers(engine, streams=True)
        answers.submit([Prepared(Request([1], Options()))])
        updates = answers.updates()
        engine.send("a")
        first = await anext(updates)
        engine.send("b")
        engine.send("c")
        return first, await anext(updates)  # A keep-alive would be None.

    first, second = asyncio.run(stream())
    assert (first.piece.text, second.piece.text) == ("a", "bc")
