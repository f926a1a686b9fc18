"""The runner of embeddings and reranking: it packs the inputs of all requests into steps.

Requests take turns, one input at a time, until a step is full. So a small request waits for a few
steps at most, however large the others are.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import BusyError, StrettoError, as_stretto_error
from stretto.base.settings import SchedulerSettings
from stretto.engine.totals import Totals
from stretto.planning.encoders import MAX_INPUTS_PER_STEP
from stretto.text.encoder_inputs import EncoderInput

Vectors = NDArray[np.float32]
_MAX_WAITING_TOKENS = 1 << 24  # Beyond these, a request is refused unless it is the only one.


@dataclass(eq=False)
class _Job:
    """One request. Its future stays pending to the end, so that it can always be cancelled."""

    inputs: Sequence[EncoderInput]
    results: Vectors
    tokens: int
    future: Future[Vectors] = field(default_factory=Future)
    next_input: int = 0

    def end(self, error: StrettoError | None = None) -> None:
        with suppress(InvalidStateError):  # It has been cancelled, or has failed already.
            if error:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.results)


class PackingRunner:
    """Runs steps on a thread of its own. `run_step` gives `width` values for each input."""

    def __init__(
        self,
        run_step: Callable[[Sequence[EncoderInput]], Vectors],
        width: int,
        settings: SchedulerSettings,
    ) -> None:
        self.totals = Totals()
        self._run_step = run_step
        self._width = width
        self._settings = settings
        self._process = os.getpid()
        self._changed = threading.Condition()
        self._jobs: deque[_Job] = deque()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="stretto-encoder", daemon=True)
        self._thread.start()

    @property
    def requests(self) -> int:
        """How many requests are under way."""
        return len(self._jobs)

    def submit(self, inputs: Sequence[EncoderInput]) -> Future[Vectors]:
        """The inputs' results, in their order. Cancelling the future drops those that are left."""
        if os.getpid() != self._process:
            raise StrettoError(
                "this model was loaded before the process forked; load it in the child instead"
            )
        results = np.empty((len(inputs), self._width), np.float32)
        job = _Job(inputs, results, sum(len(each.ids) for each in inputs))
        with self._changed:
            if self._is_closed:
                raise BusyError("the model has been closed")
            waiting = sum(each.tokens for each in self._jobs)
            has_too_many_tokens = waiting and waiting + job.tokens > _MAX_WAITING_TOKENS
            if has_too_many_tokens or len(self._jobs) > self._settings.max_queue:
                raise BusyError("too many requests are waiting for this model; try again later")
            if inputs:
                self._jobs.append(job)
                self._changed.notify()
            else:
                job.end()
        return job.future

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._is_closed)
                if self._is_closed:
                    return
                step = self._pack()
            self._run(step)
            with self._changed:
                self._jobs = deque(job for job in self._jobs if not job.future.done())
                self._jobs.rotate(-1)

    def _pack(self) -> list[tuple[_Job, int]]:
        """The next step: its inputs' jobs and indices. The first input is taken at any length."""
        step: list[tuple[_Job, int]] = []
        room = self._settings.rows_per_step
        candidates = deque(job for job in self._jobs if not job.future.done())
        while candidates and len(step) < MAX_INPUTS_PER_STEP:
            job = candidates.popleft()
            length = len(job.inputs[job.next_input].ids)
            if step and length > room:
                continue
            step.append((job, job.next_input))
            room -= length
            job.next_input += 1
            if job.next_input < len(job.inputs):
                candidates.append(job)
        return step

    def _run(self, step: list[tuple[_Job, int]]) -> None:
        if not step:
            return
        inputs = [job.inputs[index] for job, index in step]
        started = time.perf_counter()
        try:
            rows = self._run_step(inputs)
        except Exception as error:
            for job, _ in step:
                job.end(as_stretto_error(error, "a step of the encoder failed"))
            return
        self.totals.prompt_seconds += time.perf_counter() - started
        self.totals.prompt += sum(len(each.ids) for each in inputs)
        for (job, index), row in zip(step, rows, strict=True):
            job.results[index] = row
            if index == len(job.inputs) - 1:
                self.totals.finished += 1
                job.end()

    def close(self) -> None:
        """Fail the requests that are under way, once the step that is running has ended."""
        if os.getpid() != self._process:
            return  # The thread is the parent's.
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
        for job in self._jobs:
            job.end(BusyError("the model has been closed"))
        self._jobs.clear()
