"""The engine's queue of requests."""

import queue

from stretto import LLM
from stretto.base.errors import BusyError
from stretto.engine.request import Request


def test_a_finished_request_makes_room_before_its_caller_hears_of_it(model_path):
    with LLM(model_path, parallel=1, max_queue=1) as llm:
        engine = llm._model.engine
        request = Request([5, 6], llm._model.defaults.changed({"max_tokens": 1}))
        outcomes = queue.SimpleQueue()

        def submit_more(index, piece):
            """Runs on the engine's thread, so the finished request still has its slot."""
            for count in (3, 2):
                try:
                    outcomes.put(len(engine.submit([request] * count, lambda *event: None)))
                except BusyError as error:
                    outcomes.put(str(error))

        engine.submit([request], submit_more)
        assert outcomes.get() == "at most 1 requests may wait; try again later"
        assert outcomes.get() == 2
