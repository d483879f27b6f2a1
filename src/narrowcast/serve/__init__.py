"""OpenAI's API on the engine.

A request goes from `app` (HTTP) through its route's module to `model`, which makes jobs of it. `worker` runs those on
the engine's thread, and `answer` turns their tokens back into text, reasoning and tool calls.

`narrowcast chat` uses `model` and what that imports, so those need none of the server's libraries.
"""
