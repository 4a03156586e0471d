"""Runs the programs that the checks compare."""

import subprocess


class Failure(Exception):
    """A command failed, or a check did not hold."""


def run(*command: object, timeout: float | None = None) -> subprocess.CompletedProcess[str]:
    """Both outputs of a command that must succeed."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words, capture_output=True, text=True, errors="replace", timeout=timeout, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise Failure(str(error)) from error
    if done.returncode:
        raise Failure(f"`{' '.join(words)}` exited with {done.returncode}: {done.stderr.strip()[-800:]}")
    return done
