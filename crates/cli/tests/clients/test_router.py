import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import anthropic
import openai
from examples import QUESTION


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@contextmanager
def router(*replicas):
    """The command of docs/server.md, on free ports."""
    port = free_port()
    command = ["vllm-router", "--worker-urls", *(replica.url for replica in replicas), "--port", port]
    command += ["--health-check-interval-secs", "5", "--cb-failure-threshold", "1"]
    command += ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
    with subprocess.Popen(command) as process:
        try:
            client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
            while not answers(client):
                assert process.poll() is None
                time.sleep(0.2)
            yield client
        finally:
            process.kill()


def answers(client):
    try:
        return bool(client.models.list().data)
    except openai.APIError:
        return False


def ask(client, index):
    """Every other request streams. The grammar shows that fields beyond OpenAI's get through."""
    messages = [{"role": "system", "content": f"{index} " * 4}, *QUESTION]
    request = {"model": "any", "messages": messages, "extra_body": {"grammar": f'root ::= "No. {index}"'}}
    if index % 2:
        chunks = client.chat.completions.create(**request, stream=True)
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    else:
        text = client.chat.completions.create(**request).choices[0].message.content
    assert text == f"No. {index}"


def test_requests_all_succeed_after_one_of_two_replicas_is_killed(new_server):
    with new_server("-t", "1") as first, new_server("-t", "1") as second, router(first, second) as client:

        def ask_all(indices):
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(lambda index: ask(client, index), indices))

        ask_all(range(12))
        served = [replica.metric("requests_finished_total") for replica in (first, second)]
        assert min(served) > 0 and sum(served) == 12
        first.process.kill()
        first.process.wait()
        # The first twelve are those that the router had learnt to send to either.
        ask_all(range(20))
        assert second.metric("requests_finished_total") == served[1] + 20


def test_responses_and_messages_pass_through_too(server):
    with router(server) as client:
        assert "Paris" in client.responses.create(model="any", input=QUESTION).output_text
        other = anthropic.Anthropic(base_url=str(client.base_url).removesuffix("v1/"), api_key="none")
        assert "Paris" in other.messages.create(model="any", messages=QUESTION, max_tokens=30).content[0].text
