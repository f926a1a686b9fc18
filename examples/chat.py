"""Hold a conversation of two turns, and print each answer as it is generated.

python examples/chat.py [MODEL]
"""

import sys

from stretto import LLM

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

with LLM(model) as llm:
    messages = [{"role": "system", "content": "Answer in one sentence."}]
    for question in ("What is the capital of France?", "Which river flows through it?"):
        print(f"> {question}")
        messages.append({"role": "user", "content": question})
        for piece in llm.stream(messages, max_tokens=48, temperature=0):
            print(piece.text, end="", flush=True)
        answer = piece.completion  # The last piece carries the whole answer.
        messages.append(answer.message)
        print(f"\n({answer.timings.cache_n} prompt tokens came from the prefix cache)")
