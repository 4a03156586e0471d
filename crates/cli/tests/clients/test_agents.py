"""The real Codex and Claude Code, set up as docs/server.md says and otherwise with their defaults.

DACAPO_TEST_AGENTS names the folder of their programs. They would also call their makers, so they run only where
loopback is the one network; `.ci/run agents` provides that.
"""

import itertools
import json
import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from conftest import Serve
from scripted_model import write_caller

NOTE = "the harbour is marzipan"
READ_NOTE = "cat note.txt"

pytestmark = pytest.mark.skipif(
    "DACAPO_TEST_AGENTS" not in os.environ or [name for _, name in socket.if_nameindex()] != ["lo"],
    reason="needs the agents, and a network namespace with only loopback",
)


@dataclass
class Usage:
    prompt: int
    cached: int


def json_lines(text: str) -> list[Any]:
    return [json.loads(line) for line in text.splitlines()]


def run(home: Path, program: str, *arguments: str, **variables: str) -> list[Any]:
    """Runs an agent in a project of one file, with none of this process's variables, and gives its events."""
    project = home / "project"
    project.mkdir(exist_ok=True)
    (project / "note.txt").write_text(NOTE)
    node = Path(shutil.which("node") or "/usr/bin/node").parent
    done = subprocess.run(
        [Path(os.environ["DACAPO_TEST_AGENTS"], program), *arguments],
        cwd=project,
        env={"HOME": str(home), "PATH": f"{node}:/usr/bin:/bin", **variables},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return json_lines(done.stdout)


def assert_cached(requests: list[Usage]) -> None:
    """The requests are those for the call, for the answer to its result, and for the user's next message."""
    print(requests)
    assert len(requests) == 3 and requests[0].prompt > 10_000
    for earlier, later in itertools.pairwise(requests):
        assert later.cached >= 0.95 * earlier.prompt


# With its default model, Codex offers a custom tool in a namespace. With one that it does not know, a function.
@pytest.mark.parametrize(
    ("setting", "tool", "arguments"),
    [
        ("", "functions.exec", {"input": f"text(await tools.exec_command({{cmd: '{READ_NOTE}'}}))"}),
        ('model = "local"', "exec_command", {"cmd": READ_NOTE}),
    ],
    ids=["default model", "unknown model"],
)
def test_codex_calls_a_tool_and_its_prompt_stays_cached(
    serve: Serve, tmp_path: Path, setting: str, tool: str, arguments: dict[str, str]
) -> None:
    with serve(write_caller(tmp_path / "model.gguf", tool, json.dumps(arguments), NOTE)) as url:
        (tmp_path / ".codex").mkdir()
        (tmp_path / ".codex" / "config.toml").write_text(
            f'{setting}\nmodel_provider = "dacapo"\n[model_providers.dacapo]\nname = "dacapo"\nbase_url = "{url}/v1"\n'
        )
        for turn in [["What does the note say?"], ["resume", "--last", "Thank you."]]:
            events = run(tmp_path, "codex", "exec", "--json", "--skip-git-repo-check", *turn)
            *_, answer, end = events
            assert (answer["item"]["text"], end["type"]) == ("Found.", "turn.completed"), events

    [log] = (tmp_path / ".codex" / "sessions").rglob("*.jsonl")
    payloads = [line["payload"] for line in json_lines(log.read_text())]
    counts = [each["info"]["last_token_usage"] for each in payloads if each.get("type") == "token_count"]
    assert_cached([Usage(count["input_tokens"], count["cached_input_tokens"]) for count in counts])


def test_claude_code_calls_a_tool_and_its_prompt_stays_cached(serve: Serve, tmp_path: Path) -> None:
    events = []
    with serve(
        write_caller(tmp_path / "model.gguf", "Bash", json.dumps({"command": READ_NOTE}), NOTE)
    ) as url:
        for turn in [["What does the note say?"], ["--continue", "Thank you."]]:
            flags = ["--print", "--verbose", "--output-format", "stream-json", "--include-partial-messages"]
            events += run(tmp_path, "claude", *flags, *turn, ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="none")
            assert [event["result"] for event in events if event["type"] == "result"][-1] == "Found.", events

    streamed = [event["event"] for event in events if event["type"] == "stream_event"]
    counts = [event["usage"] for event in streamed if event["type"] == "message_delta"]
    cached = [count["cache_read_input_tokens"] for count in counts]
    assert_cached(
        [Usage(count["input_tokens"] + read, read) for count, read in zip(counts, cached, strict=True)]
    )
