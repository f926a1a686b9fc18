"""Use a model from asyncio. Concurrent calls are batched, and none blocks the event loop.

python examples/async_chat.py [MODEL]
"""

import asyncio
import sys

from stretto import AsyncLLM

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"


async def describe(llm: AsyncLLM, animal: str) -> None:
    answer = await llm.chat(f"Describe the {animal} in one sentence.", max_tokens=40)
    print(f"{animal}: {answer.text!r}")


async def main() -> None:
    async with AsyncLLM(model, temperature=0) as llm:
        await asyncio.gather(*(describe(llm, animal) for animal in ("owl", "fox", "whale")))


asyncio.run(main())
