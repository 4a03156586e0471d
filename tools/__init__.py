"""Development tools. Run them from the repository's root, as in `python -m tools.bench.scoreboard`.

A subpackage may use those listed above it, never those below: lib, generate, specs, then check and bench.
"""
