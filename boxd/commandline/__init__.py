"""Reads uvx, npx, uv run, docker run and other command lines into a spec."""
