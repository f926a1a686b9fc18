"""The answers to one call: from the engine's thread to the caller, parsed on the way."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

from stretto.base.errors import StrettoError
from stretto.base.pacing import Pause, never_pause
from stretto.chat.prepared import Prepared
from stretto.engine.engine import Engine
from stretto.engine.generation import Generation
from stretto.engine.request import Completion, Event, Piece
from stretto.text.reply import Delta, Kind, Reply


@dataclass(frozen=True)
class Update:
    """The next part of one answer."""

    index: int  # of the answer, in the order of submission
    piece: Piece  # as the engine wrote it
    deltas: list[Delta]  # the same text, split into reasoning, text and calls
    reply: Reply  # everything that has been parsed so far

    @property
    def done(self) -> Completion:
        """The whole answer. Only an answer's last update has it."""
        assert self.piece.completion is not None
        return self.piece.completion

    @property
    def ends_in_calls(self) -> bool:
        return bool(self.reply.calls) and self.done.finish_reason == "stop"

    def text_of(self, kind: Kind) -> str:
        """The new reasoning, or the new text of the answer."""
        return "".join(delta.text for delta in self.deltas if delta.kind is kind)


class Answers(ABC):
    """Requests under way, and the events that the engine has sent for them."""

    def __init__(self, engine: Engine, *, streams: bool) -> None:
        """Unless it `streams`, each answer comes as one update, and no token wakes the caller."""
        self._engine = engine
        self._streams = streams
        self._prepared: list[Prepared] = []
        self._replies: dict[int, Reply] = {}  # of the unfinished answers
        self._generations: dict[int, Generation] = {}
        self._pieces: dict[int, list[Piece]] = {}  # that wait for the rest of their answer
        self._events: deque[tuple[int, Event]] = deque()  # the engine's thread appends
        self._awaits_piece = streams  # whether the next piece should wake the caller
        self._is_closed = False

    def submit(self, batch: Sequence[Prepared], pause: Pause = never_pause) -> None:
        """Start these requests as one client's. Their indices follow those of earlier ones."""
        first = len(self._prepared)
        generations = self._engine.submit(
            [each.request for each in batch],
            lambda index, event: self._deliver(first + index, event),
            pause,
        )
        self._prepared += batch
        self._replies |= enumerate((each.new_reply() for each in batch), first)
        self._generations |= enumerate(generations, first)
        if self._is_closed:  # from another thread, in the meantime
            self.close()

    @property
    def unfinished(self) -> int:
        return len(self._replies)

    def close(self) -> None:
        """Stop every request that is still under way."""
        self._is_closed = True
        for generation in list(self._generations.values()):
            generation.cancel()

    def fail(self, error: StrettoError) -> None:
        """Stop every request, and make the reader of the updates raise this error."""
        self.close()
        self._deliver(0, error)

    @abstractmethod
    def _wake(self) -> None:
        """Wake the caller, from the engine's thread."""

    def _deliver(self, index: int, event: Event) -> None:
        self._events.append((index, event))
        is_last = isinstance(event, StrettoError) or event.completion
        if is_last or self._awaits_piece:
            self._wake()

    def _take(self, count: int) -> list[Update]:
        """Parse the oldest events, with one update for each answer that has something to show."""
        for _ in range(count):
            index, event = self._events.popleft()
            if isinstance(event, StrettoError):
                raise event
            self._pieces.setdefault(index, []).append(event)
        ready = [i for i, pieces in self._pieces.items() if self._streams or pieces[-1].completion]
        return [self._parse(index, Piece.joined(self._pieces.pop(index))) for index in ready]

    def _parse(self, index: int, piece: Piece) -> Update:
        reply = self._replies[index]
        deltas = reply.feed(piece.text, last=piece.completion is not None)
        if piece.completion:
            del self._replies[index], self._generations[index]
        return Update(index, piece, deltas, reply)

    def _needs_check(self, update: Update) -> bool:
        done = update.piece.completion
        has_check = self._prepared[update.index].check is not None
        return has_check and done is not None and done.finish_reason == "stop"

    def _check(self, update: Update) -> None:
        check = self._prepared[update.index].check
        assert check is not None
        check(update.reply)


class BlockingAnswers(Answers):
    """Answers for a thread that waits for them. A stream has one update for each token."""

    def __init__(self, engine: Engine, *, streams: bool) -> None:
        super().__init__(engine, streams=streams)
        self._ready = threading.Event()

    def _wake(self) -> None:
        self._ready.set()

    def updates(self) -> Generator[Update, None, None]:
        """Closing the iterator, or an interrupt, cancels the requests."""
        try:
            while self.unfinished:
                self._engine.check_process()
                self._ready.wait()
                self._ready.clear()
                while self._events:
                    for update in self._take(1 if self._streams else len(self._events)):
                        if self._needs_check(update):
                            self._check(update)
                        yield update
        finally:
            self.close()


def in_order(updates: Iterable[Update]) -> list[Update]:
    return sorted(updates, key=lambda update: update.index)
