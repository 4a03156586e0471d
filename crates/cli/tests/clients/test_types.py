"""Replies and events against the official clients' types. The clients themselves build them unchecked."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

import anthropic.types
import openai.types
import openai.types.chat
import openai.types.responses
import pytest
from conftest import Serve
from pydantic import TypeAdapter
from scripted_model import write_caller

Json = dict[str, Any]

MESSAGES = [{"role": "user", "content": "Go"}]
SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}}
# The whole reply, one that ends within the call, and one that ends within the text before it.
LIMITS = [99, 4, 2]


@pytest.fixture(scope="module")
def url(serve: Serve, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    model = tmp_path_factory.mktemp("types") / "model.gguf"
    with serve(write_caller(model, "tool_search", '{"input": "a"}', "never"), "-c", "4096") as address:
        yield address


def fetch(url: str, body: Json | None = None) -> str:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(url, json.dumps(body).encode() if body else None) as reply:
            return str(reply.read().decode())
    except urllib.error.HTTPError as error:
        return error.read().decode()


def check(kind: Any, text: str) -> Any:
    return TypeAdapter(kind).validate_json(text, strict=True)


def check_both(url: str, body: Json, whole: Any, event: Any) -> tuple[Any, list[Any]]:
    lines = fetch(url, {**body, "stream": True}).splitlines()
    texts = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    adapter = TypeAdapter(event)
    assert texts
    return check(whole, fetch(url, body)), [adapter.validate_json(text, strict=True) for text in texts]


@pytest.mark.parametrize("limit", LIMITS)
def test_chat_completions(url: str, limit: int) -> None:
    tools = [{"type": "function", "function": {"name": "tool_search", "parameters": SCHEMA}}]
    body = {
        "messages": MESSAGES,
        "tools": tools,
        "max_tokens": limit,
        "n": 2,
        "logprobs": True,
        "top_logprobs": 2,
    }
    body["stream_options"] = {"include_usage": True}
    types = openai.types.chat
    reply, _ = check_both(f"{url}/v1/chat/completions", body, types.ChatCompletion, types.ChatCompletionChunk)
    assert reply.choices[1].finish_reason == ("tool_calls" if limit == 99 else "length")


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize(
    ("tool", "item"),
    [
        ({"type": "function", "name": "tool_search", "parameters": SCHEMA}, "function_call"),
        ({"type": "custom", "name": "tool_search"}, "custom_tool_call"),
        ({"type": "tool_search", "execution": "client", "parameters": SCHEMA}, "tool_search_call"),
    ],
)
def test_responses(url: str, limit: int, tool: Json, item: str) -> None:
    body = {
        "input": "Go",
        "tools": [tool, {"type": "web_search"}],
        "max_output_tokens": limit,
        "top_logprobs": 2,
    }
    types = openai.types.responses
    reply, events = check_both(f"{url}/v1/responses", body, types.Response, types.ResponseStreamEvent)
    items = ["reasoning", "message", item][:limit]
    assert [each.type for each in reply.output] == [each.type for each in events[-1].response.output] == items


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_messages(url: str, limit: int, display: str) -> None:
    body = {
        "messages": MESSAGES,
        "tools": [{"name": "tool_search", "input_schema": SCHEMA}],
        "max_tokens": limit,
    }
    body["thinking"] = {"type": "adaptive", "display": display}
    types = anthropic.types
    reply, _ = check_both(f"{url}/v1/messages", body, types.Message, types.RawMessageStreamEvent)
    assert [block.type for block in reply.content] == ["thinking", "text", "tool_use"][
        : 3 if limit == 99 else 2
    ]
    check(types.MessageTokensCount, fetch(f"{url}/v1/messages/count_tokens", body))


def test_completions_models_and_errors(url: str) -> None:
    body = {"prompt": "<|call|>", "logprobs": 2}
    assert check(openai.types.Completion, fetch(f"{url}/v1/completions", body)).choices[0].logprobs.tokens
    [model] = json.loads(fetch(f"{url}/v1/models"))["data"]
    for kind in [openai.types.Model, anthropic.types.ModelInfo]:
        check(kind, json.dumps(model))
    too_long = [{"role": "user", "content": "0" * 5000}]
    for path, messages in [("messages", []), ("messages", too_long), ("messages/batches", MESSAGES)]:
        check(anthropic.types.ErrorResponse, fetch(f"{url}/v1/{path}", {"messages": messages}))
