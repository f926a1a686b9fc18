"""Stream an answer from a running `stretto serve` with OpenAI's SDK (`pip install openai`).

stretto serve HuggingFaceTB/SmolLM2-360M-Instruct
python examples/client.py [URL]
"""

import sys

from openai import OpenAI

url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080"

client = OpenAI(base_url=f"{url}/v1", api_key="none")
model = client.models.list().data[0].id
print(f"{model}: ", end="")

messages = [{"role": "user", "content": "Why is the sky blue?"}]
stream = client.chat.completions.create(
    model=model, messages=messages, max_tokens=48, temperature=0, stream=True
)
for chunk in stream:
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
