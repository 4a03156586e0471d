"""Correctness checks that need a GPU, a real model or another engine."""
