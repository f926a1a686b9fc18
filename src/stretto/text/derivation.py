"""Deriving a model's reasoning markers and its form of tool call from its chat template."""

import re
from dataclasses import replace

from stretto.text.probes import SAMPLE_TOOLS, TEXT, THOUGHT, Probes
from stretto.text.reply import CHANNELS, Markers, Reply
from stretto.text.tools import markup
from stretto.text.tools.derive import SAMPLE_ARGUMENTS, SAMPLE_NAMES, derive_form
from stretto.text.tools.form import ToolForm
from stretto.text.tools.framed import FramedForm
from stretto.text.tools.harmony import Harmony
from stretto.text.tools.markup import MARKER
from stretto.text.tools.tagged import CDATA_START, TaggedArguments

# A model may write these even if its template does not.
THINK = Markers("<think>", "</think>", space_before_closing="\n", space_after_closing="\n\n")
# For templates that only mention their markers, or strip them from earlier answers. The first
# entry whose closing markers occur in the source wins.
_MENTIONED = (
    Markers("<|channel>thought", "<channel|>"),
    Markers("[THINK]", "[/THINK]"),
    Markers(
        "Here are my reasoning steps:",
        "[BEGIN FINAL RESPONSE]",
        text_closing="[END FINAL RESPONSE]",
        space_before_closing="\n",
        space_after_closing="\n",
    ),
    Markers(
        "<think>",
        "</think>",
        text_opening="<response>",
        text_closing="</response>",
        wraps_always=False,
    ),
    Markers("<seed:think>", "</seed:think>"),
    THINK,
)
# A derived form is used only if it reads these back from the template's own rendering.
_TRIAL_ARGUMENTS = {"probe_key": "a, b", "probe_list": ["c", "d"], "probe_number": -1}


def derive_markers(probes: Probes) -> tuple[Markers, bool]:
    """Find the markers of an answer, and tell whether the template knows of reasoning at all."""
    source = probes.source
    if CHANNELS.opening in source:
        return CHANNELS, True
    mentioned = (m for m in _MENTIONED if m.closing in source and m.text_closing in source)
    known = _rendered_reasoning(probes) or next(mentioned, None)
    markers = known or THINK
    if not (markers.text_opening or markers.text_closing):
        markers = _with_wrapper(markers, probes)
    return markers, known is not None


def _rendered_reasoning(probes: Probes) -> Markers | None:
    """Find the markers that the template writes around a sample of reasoning."""
    before, found, after = probes.reasoned_answer.partition(THOUGHT)
    if found and TEXT in after:
        closing = after.partition(TEXT)[0].strip()
        before_text = _before_text(probes).strip()
        if MARKER.search(closing.removesuffix(before_text)):
            closing = closing.removesuffix(before_text).strip()
    else:  # Some templates keep reasoning only before calls.
        before, found, after = probes.calls(SAMPLE_ARGUMENTS, thought=THOUGHT).partition(THOUGHT)
        closing = markup.atoms(after.strip() + " ")[0]
    if not (found and MARKER.search(closing)):
        return None

    prompt = probes.prompt.rstrip()
    before = before.rstrip()
    if before == probes.answer.partition(TEXT)[0].rstrip():  # Only the prompt opens it.
        opening = prompt.removeprefix(before) if prompt.startswith(before) else ""
    elif before.startswith(prompt) and before != prompt:
        opening = before.removeprefix(prompt)
    else:
        opening = _last_distinct_marker(before)
    if not opening.strip():
        return None
    after_closing = after.partition(closing)[2]
    is_before_text = after_closing.lstrip().startswith(TEXT)
    return Markers(
        opening.strip(),
        closing,
        space_before_closing=markup.leading_space(after),
        space_after_closing=markup.leading_space(after_closing) if is_before_text else "",
    )


def _last_distinct_marker(text: str) -> str:
    """Find the shortest end of a text that starts with a marker and occurs only once."""
    endings = (text[marker.start() :] for marker in reversed(list(MARKER.finditer(text))))
    return next((ending for ending in endings if text.count(ending) == 1), "")


def _before_text(probes: Probes) -> str:
    """Find what an answer without reasoning has between the prompt and its text."""
    before = probes.answer.partition(TEXT)[0]
    return before.removeprefix(markup.common_prefix(before, probes.prompt))


def _with_wrapper(markers: Markers, probes: Probes) -> Markers:
    """Add the markers that the template writes around the text of every answer."""
    before, found, after = probes.answer.partition(TEXT)
    if not found:
        return markers
    opening = _before_text(probes)
    rest_of_prompt = probes.prompt.removeprefix(before.removesuffix(opening))
    follows_prompt = probes.prompt and not _without_reasoning(rest_of_prompt, markers).strip()
    is_reasoning = markers.opening in opening or markers.closing in opening
    is_header = MARKER.search(opening) or re.fullmatch(r"\w+\n", opening)
    if is_reasoning or not (follows_prompt and is_header):
        opening = ""
    closing = (probes.before_stop(after) or "").strip()
    is_wrapped = opening or not MARKER.fullmatch(markers.closing)
    if not (is_wrapped and MARKER.search(closing)):
        closing = ""
    if probes.before_stop(after) is None and probes.is_control(after.strip()):
        closing = after.strip()  # It ends a message, and may also be a part of a call's markup.
    markers = replace(markers, text_opening=opening, text_closing=closing)
    if not opening:
        return markers
    before, found, _ = probes.calls(SAMPLE_ARGUMENTS, text=TEXT).partition(TEXT)
    aside = before.removeprefix(probes.prompt)
    is_own_header = found and before != aside and opening not in aside and MARKER.search(aside)
    if is_own_header and aside == _without_reasoning(aside, markers):
        return replace(markers, aside_opening=aside)
    return markers


def _without_reasoning(text: str, markers: Markers) -> str:
    return text.replace(markers.closing, "").replace(markers.opening, "")


def derive_tool_form(probes: Probes, markers: Markers) -> ToolForm | None:
    """Find the form in which the template writes calls. Return None if it has no known shape."""
    if markers.answer:
        return Harmony() if "<|call|>" in probes.source else None
    sample = probes.calls(SAMPLE_ARGUMENTS, SAMPLE_ARGUMENTS)
    if SAMPLE_NAMES[1] not in sample:
        sample = probes.calls(SAMPLE_ARGUMENTS)
    if not sample:
        return None
    beside_text = probes.calls(SAMPLE_ARGUMENTS, text=TEXT)

    def calls_in(turn: str) -> str:
        return _before_end_of_turn(_from_first_call(turn, beside_text, probes, markers), probes)

    ordinary_markup = "\n".join([*markers.spelled, probes.answer.partition(TEXT)[2]])
    form = derive_form(calls_in(sample), ordinary_markup)
    if form is None:
        return None
    if isinstance(form, FramedForm) and isinstance(form.arguments, TaggedArguments):
        empty = calls_in(probes.calls({})).lstrip()
        space = empty.removeprefix(markup.filled(form.start + form.head, SAMPLE_NAMES[0], 0))
        when_empty = markup.leading_space(space).removesuffix(markup.leading_space(form.tail))
        arguments = replace(
            form.arguments,
            when_empty=when_empty if space != empty else "",
            has_cdata=CDATA_START in probes.source,
        )
        form = replace(form, arguments=arguments)

    reply = Reply(form=form, tools=SAMPLE_TOOLS)
    reply.feed(calls_in(probes.calls(_TRIAL_ARGUMENTS)), last=True)
    read = [(call.name, call.parsed) for call in reply.calls]
    return form if read == [(SAMPLE_NAMES[0], _TRIAL_ARGUMENTS)] else None


def _from_first_call(turn: str, beside_text: str, probes: Probes, markers: Markers) -> str:
    """Drop the turn's header, and the markers of its empty reasoning and its empty text."""
    answer = probes.answer.partition(TEXT)[0]
    header = probes.prompt if turn.startswith(probes.prompt) else markup.common_prefix(turn, answer)
    before_text, has_text, after_text = beside_text.partition(TEXT)
    if has_text and turn.startswith(before_text) and SAMPLE_NAMES[0] in after_text:
        # A marker that stands before the text only in a turn with calls has its match after it.
        own_markup = _without_reasoning(before_text.removeprefix(answer), markers).strip()
        if before_text.startswith(answer) and MARKER.fullmatch(own_markup):
            header = before_text + markup.atoms(after_text)[0]
    text = turn.removeprefix(header)

    before_name = text.partition(SAMPLE_NAMES[0])[0]
    for marker in (markers.closing, markers.opening):
        if marker in before_name:
            return text[before_name.rindex(marker) + len(marker) :]
    empty_text = markers.text_opening + markers.text_closing
    return text.removeprefix(empty_text) if markers.text_opening else text


def _before_end_of_turn(calls: str, probes: Probes) -> str:
    """Drop the token that ends the turn, or else the text that ends every turn."""
    last_name = max(map(calls.rfind, SAMPLE_NAMES))
    if last_name < 0:
        return ""
    answer_end = probes.answer.partition(TEXT)[2]
    # Some templates add a message of their own after the last turn, even if that has no end.
    stops_at = len(probes.before_stop(answer_end) or "")
    addition = "".join(markup.atoms(answer_end[stops_at:])[1:])
    rest = calls[last_name:]
    if addition.strip() and probes.before_stop(addition):
        rest = rest.removesuffix(addition)
    before_stop = probes.before_stop(rest)
    if before_stop is None:
        before_stop = rest.removesuffix(markup.common_suffix(rest, answer_end))
    return calls[:last_name] + before_stop
