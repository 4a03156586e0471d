"""Check that under --deterministic a request's log-probabilities have the same bits in any batch.

    python -m tools.check.determinism ./dacapo model.gguf [-- SERVER FLAGS]

One request runs alone, from the prefix cache, among 8 clients and at -ub 32, and its answer is
scored again as a part of the prompt. Exits with 1 if any differs from the first.
"""

import asyncio
import random
import sys
from argparse import Namespace
from collections.abc import Iterator

from tools.lib.server import Json, Server, Stream, argument_parser, parse_with_flags, run_all

# A token's id and log-probability, then those of the likeliest tokens.
Row = list[tuple[int, float]]
RANDOM = random.Random(0)


def request(prompt: list[int], out: int, **fields: bool) -> Stream:
    settings = {"max_tokens": out, "seed": 1, "ignore_eos": True, "logprobs": 5}
    return Stream({"prompt": prompt, **settings, **fields})


def rows(stream: Stream) -> list[Row]:
    choices = [choice for event in stream.events() for choice in event["choices"] if choice["logprobs"]]
    tokens: list[Json] = [token for choice in choices for token in choice["logprobs"]["content"]]
    return [
        [(entry["id"], entry["logprob"]) for entry in [token, *token["top_logprobs"]]] for token in tokens
    ]


def answer(server: Server, *streams: Stream, cached: bool = False, place: int = 0) -> list[Row]:
    asyncio.run(run_all(server, list(streams)))
    count = streams[place].usage()["prompt_tokens_details"]["cached_tokens"]
    if (count > 0) != cached:
        raise RuntimeError(f"{count} tokens came from the cache")
    return rows(streams[place])


def cases(args: Namespace, flags: list[str]) -> Iterator[tuple[str, list[Row]]]:
    with Server(args.dacapo, args.model, "--deterministic", *flags) as server:
        [prompt] = server.random_prompts(RANDOM, [args.prompt])
        alone = answer(server, request(prompt, args.out))
        yield "alone", alone
        yield "cached", answer(server, request(prompt, args.out), cached=True)

        # They start and end at different times, so that steps have many sizes.
        others = server.random_prompts(RANDOM, [1, 9, 40, 75, 18, 130, 260])
        batch = [request(tokens, args.out * (8 - index) // 5) for index, tokens in enumerate(others)]
        batch.insert(3, request(prompt, args.out, cache_prompt=False))
        yield "among 8 clients", answer(server, *batch, place=3)

        whole = prompt + [row[0][0] for row in alone]
        yield "as a prompt", answer(server, request(whole, 0, echo=True))[len(prompt) :]
    with Server(args.dacapo, args.model, "--deterministic", *flags, "-ub", "32") as server:
        yield "at -ub 32", answer(server, request(prompt, args.out))


def verdict(got: list[Row], want: list[Row]) -> str:
    if got == want:
        return f"bit-equal, {sum(map(len, got))} log-probabilities"
    for index, (row, wanted) in enumerate(zip(got, want, strict=True)):
        if row != wanted:
            return f"DIFFERS from token {index} on: {row[1]} for {wanted[1]}"
    raise AssertionError("unequal lists have an unequal row")


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--prompt", type=int, default=1000, help="tokens in the prompt")
    parser.add_argument("--out", type=int, default=48, help="tokens in the answer")
    args, flags = parse_with_flags(parser)
    results = cases(args, flags)
    _, alone = next(results)
    print(f"alone: {len(alone)} tokens after {args.prompt}", flush=True)
    failed = len(alone) != args.out
    for name, got in results:
        print(f"{name}: {verdict(got, alone)}", flush=True)
        failed |= got != alone
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
