"""Agent frameworks finish a tool loop against the server. `make test-agents` installs them."""

import asyncio

import pytest
from chatting import scripted, tool_loop

ANSWER = "At 12:04."


def tide(port: str) -> str:
    """Returns the time of high tide."""
    assert port == "Oban"
    return "12:04"


@pytest.fixture
def url(roomy, tmp_path, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    with scripted(roomy, tmp_path, monkeypatch) as server:
        server.script = tool_loop
        yield server.url


@pytest.mark.parametrize("kind", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_openai_agents_sdk(url, kind):
    agents, openai = pytest.importorskip("agents"), pytest.importorskip("openai")
    agents.set_tracing_disabled(True)

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
            model = getattr(agents, kind)("tiny", client)
            agent = agents.Agent("tides", model=model, tools=[agents.function_tool(tide)])
            stream = agents.Runner.run_streamed(agent, "Tide?")
            async for _ in stream.stream_events():
                pass
            return stream.final_output, (await agents.Runner.run(agent, "Tide?")).final_output

    assert asyncio.run(run()) == (ANSWER, ANSWER)


@pytest.mark.parametrize("kind", ["OpenAIChatModel", "OpenAIResponsesModel", "AnthropicModel"])
def test_pydantic_ai(url, kind):
    library = pytest.importorskip("pydantic_ai")
    from pydantic_ai.models import anthropic, openai
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    if kind == "AnthropicModel":
        model = anthropic.AnthropicModel(
            "tiny", provider=AnthropicProvider(base_url=url, api_key="none")
        )
    else:
        model = getattr(openai, kind)("tiny", provider=OpenAIProvider(f"{url}/v1", "none"))
    assert asyncio.run(library.Agent(model, tools=[tide]).run("Tide?")).output == ANSWER


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("kind", ["chat", "responses", "messages"])
def test_langchain(url, kind, streaming):
    agents = pytest.importorskip("langchain.agents")
    from langchain_anthropic import ChatAnthropic
    from langchain_openai import ChatOpenAI

    options = {"model": "tiny", "api_key": "none", "streaming": streaming}
    if kind == "messages":
        model = ChatAnthropic(base_url=url, **options)
    else:
        model = ChatOpenAI(base_url=f"{url}/v1", use_responses_api=kind == "responses", **options)
    result = agents.create_agent(model, [tide]).invoke({"messages": [("user", "Tide?")]})
    assert result["messages"][-1].text == ANSWER
