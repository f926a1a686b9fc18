"""Get an answer as a pydantic object, and another that matches a regular expression.

python examples/structured.py [MODEL]
"""

import sys

from pydantic import BaseModel, Field

from stretto import LLM

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"


class Person(BaseModel):
    name: str = Field(max_length=30)
    age: int = Field(ge=0, le=120)


with LLM(model, temperature=0) as llm:
    question = "Ada Lovelace is 36 years old. Give her name and age as JSON."
    person = llm.chat(question, response_format=Person).parsed
    print(repr(person))

    year = llm.generate("The French Revolution began in the year ", regex=r"[0-9]{4}")
    print(year.text)
