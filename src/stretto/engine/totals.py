"""The engine's counters, which the server reports."""

from dataclasses import dataclass


@dataclass
class Totals:
    """Counts since the engine started. Only the engine's thread writes them."""

    prompt: int = 0  # prompt tokens that were computed, counted chunk by chunk
    cached: int = 0  # prompt tokens that came from the prefix cache
    generated: int = 0
    drafted: int = 0
    accepted: int = 0  # of the drafted tokens
    finished: int = 0  # requests
    prompt_seconds: float = 0.0  # in the steps that computed prompt tokens
