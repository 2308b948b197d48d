"""Lets a served model call a function: python tool_loop.py [URL]

Start the server first, with `forerun serve HuggingFaceTB/SmolLM2-1.7B-Instruct -q q8_0`.
"""

import json
import sys
from typing import Any

from openai import OpenAI

PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = {
    "name": "high_tide",
    "description": "Gets the time of high tide in a port.",
    "parameters": PORT,
}
TOOLS: Any = [{"type": "function", "function": TIDE}]


def high_tide(port: str) -> str:
    return f"High tide in {port} is at 12:04."


def main(url: str = "http://127.0.0.1:8000/v1") -> None:
    client = OpenAI(base_url=url, api_key="none")
    model = client.models.list().data[0].id
    messages: list[Any] = [{"role": "user", "content": "When is high tide in Oban?"}]
    for _ in range(4):
        answer = client.chat.completions.create(
            model=model, messages=messages, tools=TOOLS, temperature=0
        )
        messages.append(reply := answer.choices[0].message)
        if not reply.tool_calls:
            print(reply.content)
            return
        for call in reply.tool_calls:
            assert call.type == "function"
            print(f"[{call.function.name}({call.function.arguments})]")
            result = high_tide(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


if __name__ == "__main__":
    main(*sys.argv[1:])
