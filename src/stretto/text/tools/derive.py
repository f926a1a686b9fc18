"""Deriving a form of tool call from the way in which a chat template writes sample calls.

The arguments are found first, by their keys and values. What stands before, between and after
the arguments of two calls is then compared, which tells the markup of each call from that of all.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

from stretto.text.tools import markup
from stretto.text.tools.form import ArgumentSyntax, ToolForm
from stretto.text.tools.framed import CALL_OBJECT, FramedForm
from stretto.text.tools.gemma import GemmaArguments
from stretto.text.tools.json_forms import BareJson, JsonArguments
from stretto.text.tools.markup import CALL_ID, INDEX, MARKER, NAME
from stretto.text.tools.python_calls import PythonArguments
from stretto.text.tools.tagged import TaggedArguments, TypeLabel

# The samples call these tools in turn, each with these arguments. Keys are in alphabetical order,
# since some templates sort them.
SAMPLE_NAMES = ("probe_first", "probe_second")
SAMPLE_IDS = ("probeid0a", "probeid0b")
SAMPLE_ARGUMENTS = {"probe_key": "PROBE_VALUE", "probe_number": 7351}

_JSON = re.compile(r'\{\s*"probe_key":\s*"PROBE_VALUE",\s*"probe_number":\s*7351\s*\}')
_PYTHON = re.compile(r"""\(probe_key=["']PROBE_VALUE["'], ?probe_number=7351\)""")
_GEMMA = re.compile(rf"\{{probe_key:({MARKER.pattern})PROBE_VALUE\1,probe_number:7351\}}")
_TAGGED = re.compile(r"probe_key(.+?)PROBE_VALUE(.+?)probe_number(.+?)7351", re.DOTALL)
_NAME_AFTER_ARGUMENTS = re.compile(rf',\s*("\w+":\s*"{NAME}")')
_JSON_TYPES = ("number", "boolean", "null", "array", "object")
_MAX_PLAIN_LEAD = 16  # characters before the name, in a form that has no marker there
# Models that write Qwen's XML sometimes forget the tag before this one.
_FUNCTION_TAG = "<function="


@dataclass(frozen=True)
class _Repetition:
    """The markup of a list: `start head ITEM tail separator head ITEM tail end`."""

    start: str
    head: str
    tail: str
    separator: str
    end: str

    @staticmethod
    def around(before: str, between: str, after: str) -> "_Repetition":
        """Work it out from the texts before, between and after two items."""
        tail = markup.common_prefix(between, after)
        between = between.removeprefix(tail)
        head = markup.common_suffix(before, between)
        return _Repetition(
            start=before.removesuffix(head),
            head=head,
            tail=tail,
            separator=between.removesuffix(head),
            end=after.removeprefix(tail),
        )


def derive_form(sample: str, ordinary_markup: str) -> ToolForm | None:
    """Find the form of one or two sample calls. Return None if they have no known shape.

    `ordinary_markup` is what an answer without calls may hold, and so cannot announce a call.
    """
    for names, hole in ((SAMPLE_NAMES, NAME), (SAMPLE_IDS, CALL_ID)):
        sample = re.sub("|".join(names), hole, sample)
    sample = re.sub(r"\b[012]\b", INDEX, sample)
    found = _find_arguments(sample)
    if not found:
        return None
    arguments, gaps = found

    after = gaps[-1].rstrip()
    form = FramedForm(head=gaps[0], arguments=arguments, tail=after, separator=None)
    if len(gaps) > 2:
        calls = _Repetition.around(gaps[0], gaps[1], after)
        form = FramedForm(arguments=arguments, **vars(calls))
    form = _with_name_first(replace(form, trailing_space=gaps[-1].removeprefix(after)))
    if NAME not in form.head or NAME in form.start + (form.separator or "") + form.end:
        return None
    return _with_opening(form, ordinary_markup)


def _find_arguments(sample: str) -> tuple[ArgumentSyntax, list[str]] | None:
    """Find the syntax of the arguments, and the texts around each call's arguments."""
    if _JSON.search(sample):
        return JsonArguments(), _gaps(sample, _JSON)
    if _PYTHON.search(sample):
        return PythonArguments(), _gaps(sample, _PYTHON)
    if found := _GEMMA.search(sample):
        return GemmaArguments(found[1]), _gaps(sample, _GEMMA)
    found = _TAGGED.search(sample)
    if not found:
        return None

    after_string_key, between, after_number_key = found.groups()
    gaps = _gaps(sample, _TAGGED)
    members = _Repetition.around(gaps[0], between, gaps[1])
    after_key = markup.common_prefix(after_string_key, after_number_key)
    if not all(MARKER.search(each) or "<" in each for each in (members.head, members.tail)):
        return None
    if not after_key.strip():
        return None
    arguments = TaggedArguments(
        before_key=members.head,
        after_key=after_key,
        after_value=members.tail,
        separator=members.separator,
        label=_type_label(after_string_key[len(after_key) :], after_number_key[len(after_key) :]),
    )
    gaps = [gap.removesuffix(members.head) for gap in gaps[:-1]] + gaps[-1:]
    return arguments, gaps[:1] + [gap.removeprefix(members.tail) for gap in gaps[1:]]


def _gaps(sample: str, arguments: re.Pattern[str]) -> list[str]:
    spans = [(0, 0), *(each.span() for each in arguments.finditer(sample)), (len(sample), 0)]
    return [sample[start:end] for (_, start), (end, _) in pairwise(spans)]


def _type_label(of_string: str, of_number: str) -> TypeLabel | None:
    """Compare what stands before a string and before a number, from where they differ."""
    if of_string == of_number:
        return None
    after = markup.common_suffix(of_string, of_number)
    number_label = of_number.removesuffix(after)
    others = (number_label,)
    if number_label in ("number", "integer"):
        return TypeLabel(
            of_string.removesuffix(after), tuple(dict.fromkeys(others + _JSON_TYPES)), after
        )
    return TypeLabel(of_string.removesuffix(after), others, after)


def _with_name_first(form: FramedForm) -> FramedForm:
    """Move the name before the arguments in a JSON object, since a grammar needs it first."""
    late_name = _NAME_AFTER_ARGUMENTS.match(form.tail)
    if NAME in form.head or not late_name:
        return form
    before, _, key = form.head.rpartition("{")
    return replace(form, head=f"{before}{{{late_name[1]}, {key}", tail=form.tail[late_name.end() :])


def _with_opening(form: FramedForm, ordinary_markup: str) -> ToolForm | None:
    """Give a form the shortest start of its calls that sets them apart from an ordinary answer."""
    lead = markup.literals(form.start + form.head)[0].lstrip()
    opening = next((each for each in _openings(lead) if each not in ordinary_markup), "")
    if opening:
        form = _without_leading_space(form)
        may_slip = lead.endswith(_FUNCTION_TAG) and opening != _FUNCTION_TAG
        return replace(form, opening=opening, slips=((_FUNCTION_TAG, lead),) if may_slip else ())
    as_object = CALL_OBJECT.fullmatch(form.start + form.head)
    if as_object and not as_object[1].strip() and as_object[2] == "name":
        return BareJson(as_object[3], "; " if form.separator is None else form.separator)
    return form if len(MARKER.sub("", lead)) <= _MAX_PLAIN_LEAD else None


def _openings(lead: str) -> Iterator[str]:
    for marker in MARKER.finditer(lead):
        yield lead[: marker.end()]
    if lead.startswith("<"):  # a tag with the name inside it
        yield lead


def _without_leading_space(form: FramedForm) -> FramedForm:
    """A grammar starts at the opening, so white space before that belongs between the calls."""
    if form.start.strip():
        return replace(form, start=form.start.lstrip())
    space = markup.leading_space(form.head)
    separator = None if form.separator is None else form.separator + space
    return replace(form, start="", head=form.head.lstrip(), separator=separator)
