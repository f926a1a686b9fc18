"""The speculation controller: how many draft tokens should this step verify?

There is no fixed number of speculative tokens. Each decode step takes the number that maximises

    expected tokens / (seconds spent on drafting + seconds of the target's forward pass)

The numerator. Every sequence gets one token in any case. Each draft token adds its cumulative
probability: the probability that it and all its ancestors in the draft tree are accepted. Drafters
estimate that from how often similar proposals were accepted before.

The denominator. Each draft token is one more row in the forward pass. `StepCosts` predicts the
pass's time for any number of rows from the steps that have run, on this machine and under its load.

The choice. The draft tokens of all sequences are ranked by cumulative probability, and the step
verifies the prefix of that ranking with the best ratio. A child never outranks its parent, so each
prefix is a set of whole trees. The best prefix may be empty, as it often is in a large batch, where
further rows are no longer cheap. That step is plain decoding.

A draft model's passes cost time too. Before each one, its drafter asks `is_worthwhile` whether
the tokens that it expects to add would raise the ratio.

Beside a prefill, the rule is the same, but each draft token costs as much as a row of that prefill.

Even a draft that is thrown away takes time, which counts on a fast model. `Credit` bounds the loss.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from stretto.speculation.costs import Costs
from stretto.speculation.tree import Draft, Node

# tests/speculation/test_controller.py simulates several machines, and holds these to their purpose.

# Speculation must be predicted to beat plain decoding by this factor. The best of several noisy
# predictions is too high on average, so a predicted tie would be a loss.
_MIN_SPEEDUP = 1.02
# Less likely tokens are not even ranked, however cheap a row seems. Such a token gains less than
# the noise in a step's time, and every ranked token costs time in Python.
_MIN_PROBABILITY = 0.04
# The cheapest extra row is looked for among so many more rows, since kernels take rows in tiles of
# up to four, and the cost rises in leaps.
_PROBED_ROWS = (1, 2, 4)

# These three are in units of a plain step.
_ALLOWED_LOSS = 0.005  # for each step, to find out when drafts begin to pay
_MAX_CREDIT = 0.5  # It bridges the gaps between good drafts, and is soon spent when they end.
_MAX_DEBT = 8 * _ALLOWED_LOSS  # so that the start of a long copy is missed by at most eight tokens


class Credit:
    """The time that drafts have saved of late. While it is negative, steps draft nothing."""

    def __init__(self) -> None:
        self._steps = _MAX_CREDIT

    def allows_draft(self) -> bool:
        """Ask once for each step."""
        self.add(_ALLOWED_LOSS)
        return self._steps >= 0

    def add(self, gain: float) -> None:
        self._steps = min(max(self._steps + gain, -_MAX_DEBT), _MAX_CREDIT)


class Forecast(NamedTuple):
    """What a drafter expects of one more pass of its network."""

    probabilities: list[float]  # the cumulative probability of each token that it would add
    seconds: float


class _Ranked(NamedTuple):
    """A draft token in the step's ranking, with the draft that it belongs to."""

    probability: float  # cumulative
    node: Node
    draft: Draft


class _Plan(NamedTuple):
    """A number of draft tokens to verify, with the speed that it is predicted to give."""

    tokens_per_second: float
    draft_tokens: int


class Controller:
    """Makes the decisions of one step. Drafters grow `drafts`, and then `choose` prunes them."""

    def __init__(
        self, drafts: list[Draft], batch_size: int, max_draft_tokens: int, costs: Costs | None
    ) -> None:
        """`batch_size` counts all sequences of the step, with or without a draft.

        Without `costs`, time is ignored and every draft is verified as far as the limits allow.
        That is what --verify-width asks for.
        """
        self.drafts = drafts
        self._batch_size = batch_size
        self._max_draft_tokens = max_draft_tokens
        self._costs = costs
        self._started = time.perf_counter()
        self._pass_seconds: list[float] = []  # predictions, by the number of draft tokens
        self._break_even: dict[int, float] = {}  # by the number of likelier draft tokens
        self._chosen: list[float] = []  # the cumulative probabilities of the tokens to verify
        # A token whose cumulative probability is below this cannot pay for its row.
        self.min_probability = self._break_even_probability(0)

    def _seconds(self, costs: Costs, draft_tokens: int) -> float:
        for count in range(len(self._pass_seconds), draft_tokens + 1):
            self._pass_seconds.append(costs.seconds(self._batch_size + count))
        return self._pass_seconds[draft_tokens]

    def _break_even_probability(self, likelier: int) -> float:
        """Return what plain decoding yields in the time of a row that follows so many others."""
        costs = self._costs
        if not costs:
            return 0.0
        if likelier not in self._break_even:
            before = self._seconds(costs, likelier)
            row_seconds = min(
                [(self._seconds(costs, likelier + more) - before) / more for more in _PROBED_ROWS]
            )
            tokens = self._batch_size * row_seconds / self._seconds(costs, 0)
            self._break_even[likelier] = max(tokens, _MIN_PROBABILITY)
        return self._break_even[likelier]

    def grow(
        self, draft: Draft, expand: Callable[[Node], None] | None = None
    ) -> list[tuple[float, Node]]:
        """Return a draft's nodes, best first, as far as one more could pay for its row.

        `expand` may give each of those nodes its children.
        """
        nodes: list[tuple[float, Node]] = []
        for probability, node in draft.best_first(self.min_probability, expand):
            if probability < self._break_even_probability(len(nodes)):
                break
            nodes.append((probability, node))
        return nodes

    @property
    def must_explore(self) -> bool:
        """Whether a network should draft whatever its forecast says.

        It should at the start of a lone answer, which may suit it better than the last one did.
        """
        return self._batch_size == 1 and self.drafts[0].is_first_step

    def is_worthwhile(self, forecasts: Iterable[Forecast]) -> bool:
        """Whether the first pass of a drafter, or its first few together, would raise the rate."""
        if not self._costs:
            return True
        probabilities = [each.probability for each in self._ranking()]
        present = self._best_plan(self._costs, probabilities)
        drafting_seconds = 0.0
        for forecast in forecasts:
            probabilities = sorted(probabilities + forecast.probabilities, reverse=True)
            del probabilities[self._max_draft_tokens :]
            drafting_seconds += forecast.seconds
            plan = self._best_plan(self._costs, probabilities, drafting_seconds)
            if plan.tokens_per_second > present.tokens_per_second:
                return True
        return False

    def break_even_chain(self, passes: int, pass_seconds: float) -> list[float]:
        """For each of a network's next passes, the cumulative probability at which its token pays.

        The token must make up for its pass and for its row. That is a further row, or the row of
        the least likely token in the present plan.
        """
        costs = self._costs
        if not costs:
            return [0.0] * passes
        probabilities = [each.probability for each in self._ranking()]
        rate, count = self._best_plan(costs, probabilities)
        further_rows = [
            rate * (self._seconds(costs, count + more) - self._seconds(costs, count)) / more
            for more in range(1, passes + 1)
        ]
        cheapest_rows = sorted(probabilities[:count] + further_rows)[:passes]
        return [rate * pass_seconds + row for row in cheapest_rows]

    def choose(self) -> dict[Draft, list[Node]]:
        """Return the nodes to verify, for each draft that has any."""
        ranking = self._ranking()
        if self._costs and ranking:
            plan = self._best_plan(self._costs, [each.probability for each in ranking])
            del ranking[plan.draft_tokens :]
        self._chosen = [each.probability for each in ranking]
        chosen: dict[Draft, list[Node]] = {}
        for each in ranking:
            chosen.setdefault(each.draft, []).append(each.node)
        return chosen

    def expected_gain(self) -> float:
        """Return what the chosen draft should save after its drafting time, in plain steps."""
        assert self._costs
        plain_seconds = self._seconds(self._costs, 0)
        seconds = (
            time.perf_counter() - self._started + self._seconds(self._costs, len(self._chosen))
        )
        return 1 + sum(self._chosen) / self._batch_size - seconds / plain_seconds

    def _ranking(self) -> list[_Ranked]:
        """Return the likeliest nodes of all drafts, best first, as many as a step has room for."""
        nodes = [
            _Ranked(probability, node, draft)
            for draft in self.drafts
            for probability, node in self.grow(draft)
        ]
        nodes.sort(key=lambda each: -each.probability)
        return nodes[: self._max_draft_tokens]

    def _best_plan(
        self, costs: Costs, probabilities: Sequence[float], more_drafting_seconds: float = 0
    ) -> _Plan:
        """Return the best prefix of draft tokens with these descending cumulative probabilities."""
        self._seconds(costs, len(probabilities))
        drafting_seconds = time.perf_counter() - self._started + more_drafting_seconds

        expected_tokens = float(self._batch_size)
        # The margin grows while plain decoding is not timed, so that a narrow win is checked again.
        margin = _MIN_SPEEDUP + costs.discount(self._batch_size)
        best = _Plan(margin * expected_tokens / (drafting_seconds + self._pass_seconds[0]), 0)
        for count, probability in enumerate(probabilities, 1):
            expected_tokens += probability
            rate = expected_tokens / (drafting_seconds + self._pass_seconds[count])
            best = max(best, _Plan(rate, count))
        return best
