from dotenv import load_dotenv

# `adk` loads the nearest .env by itself; this does the same for a Runner of your own.
load_dotenv(encoding="utf-8-sig")

from . import agent as agent  # noqa: E402  (`adk eval` looks for it here)
