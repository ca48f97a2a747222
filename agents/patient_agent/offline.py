"""What the user can type when there is no API key. With a key, none of this is used."""

import os
from typing import Any

from adk_longrun.offline import Commands, Exchange, Reply, Situation

#: What the tool calls the question, which depends on where the colleague is.
ARGUMENT = "request" if os.environ.get("COLLEAGUE_URL", "").strip() else "question"
QUESTIONS = (
    "What is the meaning of life?",
    "Should I take the job?",
    "Why are we here?",
    "What is six times seven?",
)
SMALL_TALK = (
    "My colleague is thinking it over.",
    "Good questions take a moment.",
    "I can almost hear the gears turning.",
    "This one is getting proper attention.",
    "Thank you for bearing with us.",
    "I will tell you as soon as I hear.",
)


class Company(Commands):
    def subject(self, job: Exchange) -> str:
        return f'my colleague\'s work on "{str(job.args.get(ARGUMENT))[:80]}"'

    def outcome(self, job: Exchange, result: Any) -> str:
        return f"is done. The answer is: {result}"

    def tell(self, now: Situation, news: Exchange) -> Reply | None:
        match news.response:
            case {"status": "in-progress", "check_in": {"number": n}} if n <= len(SMALL_TALK):
                return SMALL_TALK[int(n) - 1]
            case {"status": "in-progress", "check_in": _, "elapsed_seconds": seconds}:
                return f"That makes {seconds:.0f} seconds, and I am still here with you."
        return super().tell(now, news)


rules = Company(
    {
        **{question: f'ask_colleague {ARGUMENT}="{question}"' for question in QUESTIONS},
        "Ask my colleague: {text...=is it raining}": f"ask_colleague {ARGUMENT}={{text}}",
    }
)
