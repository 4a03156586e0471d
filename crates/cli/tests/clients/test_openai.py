import json
import math
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from examples import ABOUT_WEATHER, QUESTION, Booking, Weather


def connect(server, key="none"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    return connect(server)


def test_a_chat_is_the_same_whole_streamed_and_batched(client):
    assert [model.id for model in client.models.list()] == ["smol"]
    request = {"model": "any", "messages": QUESTION, "max_completion_tokens": 30}
    whole = client.chat.completions.create(**request)
    text = whole.choices[0].message.content
    assert "Paris" in text and whole.choices[0].finish_reason == "stop"

    def streamed(_):
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return stream.get_final_completion()

    with ThreadPoolExecutor(6) as threads:
        for reply in threads.map(streamed, range(6)):
            assert reply.choices[0].message.content == text
            assert reply.usage.total_tokens == whole.usage.total_tokens
            assert 0 < reply.usage.prompt_tokens - reply.usage.prompt_tokens_details.cached_tokens <= 16


def test_logprobs_spell_the_answer(client):
    reply = client.chat.completions.create(
        model="", messages=QUESTION, max_tokens=5, logprobs=True, top_logprobs=3
    )
    tokens = reply.choices[0].logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == reply.choices[0].message.content
    assert all(token.logprob == token.top_logprobs[0].logprob < 0 for token in tokens)


def test_the_unlikely_tool_is_called_when_it_is_named_and_its_result_is_taken(client):
    tools = [openai.pydantic_function_tool(tool) for tool in (Weather, Booking)]
    choice = {"type": "function", "function": {"name": "Booking"}}
    with client.chat.completions.stream(
        model="", messages=ABOUT_WEATHER, tools=tools, tool_choice=choice
    ) as stream:
        reply = stream.get_final_completion().choices[0]
    [call] = reply.message.tool_calls
    assert reply.finish_reason == "tool_calls" and isinstance(call.function.parsed_arguments, Booking)

    history = [*ABOUT_WEATHER, reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Booked."}]
    after = client.chat.completions.create(model="", messages=history, tools=tools, max_tokens=4)
    assert after.usage.prompt_tokens_details.cached_tokens > 100


def test_structured_outputs_parse(client):
    reply = client.chat.completions.parse(model="", messages=QUESTION, response_format=Booking)
    assert isinstance(reply.choices[0].message.parsed, Booking)
    assert isinstance(
        client.responses.parse(model="", input=QUESTION, text_format=Booking).output_parsed, Booking
    )


def test_a_json_object_parses(client, server):
    # So small a model would go on adding keys for ever.
    [closing] = server.json("/tokenize", {"content": "}"})["tokens"]
    settings = {"response_format": {"type": "json_object"}, "logit_bias": {closing: 8}, "max_tokens": 200}
    reply = client.chat.completions.create(model="", messages=QUESTION, **settings)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_completions_echo_and_score_their_prompts(client):
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    reply = client.completions.create(model="", prompt=prompts, max_tokens=0, echo=True, logprobs=1)
    assert [choice.text for choice in reply.choices] == prompts
    paris, rome = (choice.logprobs.token_logprobs[-1] for choice in reply.choices)
    assert paris > rome + 2
    chunks = client.completions.create(model="", prompt="1, 2, 3,", stop="6", max_tokens=20, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " 4, 5, "


def test_responses_stream(client):
    with client.responses.stream(model="", input=QUESTION[0]["content"], max_output_tokens=30) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
        final = stream.get_final_response()
    assert (
        "Paris" in final.output_text and "".join(deltas) == final.output_text and final.status == "completed"
    )


def test_embeddings_are_closer_for_related_texts(new_server):
    texts = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose in March."]
    with new_server("--embeddings", "--pooling", "mean") as server:
        cat, kitten, rates = (
            row.embedding for row in connect(server).embeddings.create(model="", input=texts).data
        )
    assert len(cat) == 576 and math.hypot(*cat) == pytest.approx(1)
    assert math.dist(cat, kitten) < math.dist(cat, rates)


def test_errors_are_the_clients_own(client, guarded):
    with pytest.raises(openai.BadRequestError, match="top_p"):
        client.chat.completions.create(model="", messages=QUESTION, top_p=7, stream=True)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="", prompt=[5] * 5000)
    assert (refusal.value.body["n_prompt_tokens"], refusal.value.body["n_ctx"]) == (5000, 4096)
    with pytest.raises(openai.AuthenticationError):
        connect(guarded).chat.completions.create(model="", messages=QUESTION)
    assert connect(guarded, "secret").chat.completions.create(model="", messages=QUESTION).choices


@pytest.mark.parametrize("command", ["run", "chat"])
def test_the_commands_take_the_same_constraints(server, command):
    def output(*flags):
        dacapo, _, *model = server.command[:4]
        words = [dacapo, command, *model, "-p", "Hello", "--temp", "0", *flags]
        return (
            subprocess.check_output(words, text=True)
            .removeprefix("Hello" if command == "run" else "")
            .strip()
        )

    Booking.model_validate_json(output("-j", json.dumps(Booking.model_json_schema())))
    assert output("--grammar", 'root ::= "zig" | "zag"') in ("zig", "zag")
