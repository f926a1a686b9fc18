"""Where reasoning meets a prefilled answer, a thinking budget or a grammar."""

from copy import copy

import pytest

from stretto.chat.chat_model import ChatModel
from stretto.chat.conversation import Conversation
from stretto.chat.grammars import Constraint, with_grammar
from stretto.chat.settings import ChatSettings
from stretto.engine.constraints import Constraints, ConstraintState
from stretto.text.chat_format import ChatFormat
from stretto.text.reply import Reply
from stretto.text.template import ChatTemplate

USER = {"role": "user", "content": "Hi"}
NUMBER = Constraint("regex", "[0-9]", "format")


def template(answer, prompt=""):
    return (
        "{% for m in messages %}<|im_start|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        f"{answer}{{% endif %}}<|im_end|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|im_start|>{prompt}{{% endif %}}"
    )


MENTIONED = template("{{ m.content.split('</think>')[-1] }}")
TIGHT = template("<think>{{ m.reasoning_content }}</think>{{ m.content }}")
WRAPPED = template(
    "{% if m.reasoning_content %}<|think|>{{ m.reasoning_content }}<|thought|>{% endif %}"
    "<|text|>{{ m.content }}<|done|>",
    "<|think|>",
)


@pytest.fixture(scope="module")
def chat_model(llm):
    """Make a ChatModel of the tiny model with another template."""

    def make(source, budget_message=None):
        model = copy(llm._chat.model)
        model.chat = ChatFormat(ChatTemplate(model.tokenizer.vocabulary, source))
        return ChatModel(model, ChatSettings(reasoning_budget_message=budget_message))

    return make


def admits(chat, text, **fields):
    """Tell whether this may be the whole answer, in reasoning that a digit must follow."""
    tokenizer = chat.model.tokenizer
    start = Constraints(markers=chat._markers, is_reasoning=True, **fields)
    constraints = with_grammar(start, chat.model, NUMBER, (), must_call=False, parallel_calls=False)
    state = ConstraintState(constraints, tokenizer)
    for token in [*tokenizer.encode_continuation(text), tokenizer.vocabulary.eos]:
        mask = state.allowed()
        if mask is not None and not mask[token // 8] >> token % 8 & 1:
            return False
        state.accept(token)
    return True


@pytest.mark.parametrize(
    ("source", "message", "terminator"),
    [
        (MENTIONED, "", "\n</think>\n\n"),
        (MENTIONED, "Enough.\n", "Enough.\n</think>\n\n"),
        (MENTIONED, "So.</think>", "So.</think>"),
        (TIGHT, "", "</think>"),
    ],
)
def test_a_spent_budget_closes_the_reasoning_as_the_model_would(
    chat_model, source, message, terminator
):
    assert chat_model(source, message)._terminator == terminator


def test_one_line_break_may_stand_between_the_reasoning_and_a_grammar(chat_model):
    assert admits(chat_model(MENTIONED), "Hm.</think>5")
    assert admits(chat_model(MENTIONED), "Hm.</think>\n5")
    assert not admits(chat_model(MENTIONED), "Hm.</think>\n\n\n5")
    assert not admits(chat_model(TIGHT), "Hm.</think>\n5")
    forced = {"budget": 0, "terminator": "\n</think>\n"}
    assert admits(chat_model(MENTIONED), "\n</think>\n5", **forced)
    assert not admits(chat_model(MENTIONED), "\n</think>\n\n5", **forced)


def test_a_response_format_stands_inside_the_wrapper_of_the_text(chat_model):
    assert admits(chat_model(WRAPPED), "Hm.<|thought|><|text|>5")
    assert not admits(chat_model(WRAPPED), "Hm.<|thought|>5")
    reply = Reply(chat_model(WRAPPED)._markers, is_reasoning=True)
    reply.feed("Hm.<|thought|><|text|>5", last=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "5")


def test_a_prefilled_answer_closes_the_reasoning_and_opens_the_wrapper(chat_model):
    conversation = Conversation(messages=[USER, {"role": "assistant", "content": "So"}])
    rendered = chat_model(WRAPPED).render(conversation)
    assert rendered.text.endswith("<|im_start|><|think|><|thought|><|text|>So")
    assert not rendered.is_reasoning


@pytest.mark.parametrize(
    ("source", "variables", "is_reasoning"),
    [
        (MENTIONED, {"enable_thinking": True}, True),
        (MENTIONED, {}, False),
        (MENTIONED + "<think></think>", {"enable_thinking": True}, False),
    ],
)
def test_reasoning_that_is_asked_for_is_opened_before_a_grammar(
    chat_model, source, variables, is_reasoning
):
    conversation = Conversation(messages=[USER], constraint=NUMBER, variables=variables)
    assert chat_model(source).render(conversation).is_reasoning == is_reasoning
