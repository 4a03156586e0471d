"""The shapes of real models, and llama.cpp's speed on them. README.md describes the format."""
