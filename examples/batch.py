"""Answer many prompts at once. The engine batches them, and the answers keep their order.

python examples/batch.py [MODEL]
"""

import sys

from stretto import LLM

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

countries = ["Japan", "Kenya", "Peru", "Norway"]
conversations = [
    [{"role": "user", "content": f"What is the capital of {country}?"}] for country in countries
]

with LLM(model) as llm:
    answers = llm.batch(conversations, max_tokens=24, temperature=0)

for country, answer in zip(countries, answers, strict=True):
    print(f"{country}: {answer.text!r}")
