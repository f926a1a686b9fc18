"""Each vision tower against transformers' answer, from every kind of file that can hold one."""

import pytest

from stretto import LLM
from tests.support.pictures import TOWERS, ask, check_answer, peer_keywords
from tests.support.tiers import slow_except

NAMES = sorted(path.name for path in TOWERS.iterdir())


@pytest.mark.parametrize("name", slow_except(NAMES, "qwen3vl"))
def test_a_converted_checkpoint_gives_the_answer_of_transformers(name, caplog):
    with LLM(f"{TOWERS / name}:BF16", threads=1) as llm:
        check_answer(name, ask(llm))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.parametrize("name", slow_except(NAMES, "gemma3"))
def test_the_files_of_llama_cpp_give_the_answer_of_transformers(name):
    with LLM(TOWERS / name / "peer" / "model.gguf", threads=1, **peer_keywords(name)) as llm:
        check_answer(name, ask(llm))
