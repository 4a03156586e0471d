"""The real server with a real model, through the programs that people use with it.

DACAPO names the binary, and DACAPO_TEST_MODEL a GGUF file of SmolLM2-135M-Instruct. `.ci/run clients`
provides both, and the clients.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import pytest

from tools.lib.server import Server


@pytest.fixture(scope="session")
def new_server() -> Callable[..., Server]:
    return lambda *flags: Server(os.environ["DACAPO"], os.environ["DACAPO_TEST_MODEL"], "-c", "4096", *flags)


@pytest.fixture(scope="session")
def server(new_server: Callable[..., Server]) -> Iterator[Server]:
    with new_server("--temp", "0", "-a", "smol") as running:
        yield running


@pytest.fixture(scope="session")
def guarded(new_server: Callable[..., Server]) -> Iterator[Server]:
    with new_server("--temp", "0", "-n", "8", "--api-key", "secret") as running:
        yield running


Serve = Callable[..., AbstractContextManager[str]]


@pytest.fixture(scope="session")
def serve() -> Serve:
    """Serves another model, and gives the URL."""

    @contextmanager
    def start(model: Path, *flags: str) -> Iterator[str]:
        with Server(os.environ["DACAPO"], str(model), "--device", "cpu", "-t", "1", *flags) as running:
            yield running.url

    return start
