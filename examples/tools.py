"""Let the model call a function, and give it the result.

python examples/tools.py [MODEL]
"""

import sys
from typing import Literal

from pydantic import BaseModel

from stretto import LLM

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-360M-Instruct"

WEATHER = {"Oslo": "snow, -3 C", "Cairo": "sunny, 31 C"}


class Arguments(BaseModel):
    city: Literal["Oslo", "Cairo"]


tools = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the weather in a city.",
            "parameters": Arguments.model_json_schema(),
            "strict": True,
        },
    }
]
messages = [{"role": "user", "content": "What is the weather in Oslo?"}]

with LLM(model, temperature=0) as llm:
    # A small model needs to be told to call. A larger one can decide with "auto".
    answer = llm.chat(messages, tools=tools, tool_choice="required", parallel_tool_calls=False)
    messages.append(answer.message)
    for call in answer.tool_calls:
        result = WEATHER[call.arguments["city"]]
        print(f"{call.name}({call.arguments}) -> {result}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    # A small model would repeat its call, so we begin its answer and let it continue.
    opening = "The tool reports that Oslo has"
    messages.append({"role": "assistant", "content": opening})
    print(opening + llm.chat(messages, tools=tools, tool_choice="none", max_tokens=48).text)
