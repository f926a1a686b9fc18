"""Trying a request to Hugging Face again after a failure that may pass."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import TypeVar

import httpx2
import tenacity
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_ATTEMPTS = 6
# A server that asks for a longer wait ends the command, and the message gives the wait.
MAX_WAIT_SECONDS = 300

_BACKOFF = tenacity.wait_exponential(multiplier=0.5)  # 0.5, 1, 2, 4 and 8 seconds
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_NO_CONNECTION = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


def with_retries(request: Callable[[], T], name: str, *, is_first_contact: bool = False) -> T:
    """Call `request` until it succeeds, with exponential back-off or as the server asks.

    At the first contact, a connection that cannot be made means that there is no network. That
    fails at once, so that an offline machine falls back on its cache without delay.
    """

    def is_transient(error: BaseException) -> bool:
        if isinstance(error, HfHubHTTPError):
            is_soon = requested_wait(error) <= MAX_WAIT_SECONDS
            return error.response.status_code in _TRANSIENT_STATUSES and is_soon
        if is_first_contact and isinstance(error, _NO_CONNECTION):
            return False
        return isinstance(error, httpx2.TransportError)

    def announce(state: tenacity.RetryCallState) -> None:
        error = _error_of(state)
        if isinstance(error, HfHubHTTPError):
            cause = f"HTTP {error.response.status_code}"
        else:
            cause = type(error).__name__
        log.warning("%s: %s; trying again in %.3g s", name, cause, state.upcoming_sleep)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient),
        wait=lambda state: max(_BACKOFF(state), requested_wait(_error_of(state))),
        stop=tenacity.stop_after_attempt(MAX_ATTEMPTS),
        before_sleep=announce,
        reraise=True,
    )
    return retrying(request)


def requested_wait(error: BaseException | None) -> float:
    """The seconds that a response asks for, in Retry-After or the hub's RateLimit; or else 0."""
    if not isinstance(error, HfHubHTTPError):
        return 0
    headers = error.response.headers
    retry_after = headers.get("Retry-After", "").strip()
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(retry_after).timestamp() - time.time()
    limit = parse_ratelimit_headers(headers)
    return limit.reset_in_seconds if limit and limit.remaining == 0 else 0


def _error_of(state: tenacity.RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None
