import anthropic
import pytest
from examples import ABOUT_WEATHER, QUESTION, Booking, Weather


def connect(server, key="none"):
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0)


@pytest.fixture
def client(server):
    return connect(server)


def test_a_message_is_the_same_whole_and_streamed_and_its_tokens_are_counted(client):
    request = {"model": "any", "system": "Answer in one sentence.", "messages": QUESTION}
    whole = client.messages.create(**request, max_tokens=30)
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn"
    with client.messages.stream(**request, max_tokens=30) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    assert usage.output_tokens == whole.usage.output_tokens and usage.cache_read_input_tokens > 0
    assert (
        client.messages.count_tokens(**request).input_tokens
        == usage.input_tokens + usage.cache_read_input_tokens
    )


def test_stops_and_limits_are_reported(client):
    stopped = client.messages.create(model="any", messages=QUESTION, max_tokens=30, stop_sequences=["Paris"])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "Paris")
    assert client.messages.create(model="any", messages=QUESTION, max_tokens=2).stop_reason == "max_tokens"


def test_the_unlikely_tool_is_called_when_it_is_named_and_its_result_is_taken(client):
    tools = [{"name": tool.__name__, "input_schema": tool.model_json_schema()} for tool in (Weather, Booking)]
    request = {"model": "any", "tools": tools, "messages": ABOUT_WEATHER, "max_tokens": 200}
    with client.messages.stream(**request, tool_choice={"type": "tool", "name": "Booking"}) as stream:
        reply = stream.get_final_message()
    [call] = reply.content
    assert (reply.stop_reason, call.name) == ("tool_use", "Booking")
    Booking.model_validate(call.input)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Booked."}
    history = [
        *ABOUT_WEATHER,
        {"role": "assistant", "content": reply.content},
        {"role": "user", "content": [result]},
    ]
    after = client.messages.create(**{**request, "messages": history, "max_tokens": 4})
    assert after.usage.cache_read_input_tokens > 100


def test_errors_are_the_clients_own(client, guarded):
    with pytest.raises(anthropic.BadRequestError, match="messages"):
        client.messages.create(model="any", messages=[], max_tokens=1)
    with pytest.raises(anthropic.AuthenticationError):
        connect(guarded).messages.create(model="any", messages=QUESTION, max_tokens=1)
    assert connect(guarded, "secret").messages.create(model="any", messages=QUESTION, max_tokens=1).content
