"""The parts behind one `Job`."""

from collections.abc import Callable, Sequence

from .places import Places
from .replay import Replay
from .secrets import Secrets
from .steps import Steps
from .tally import Tally
from .undo import Undo
from .waits import Waits


class Operations:
    def __init__(self, replay: Replay, callback_url: str | None) -> None:
        self.replay, self.tally, self.callback_url = replay, replay.tally, callback_url
        self.undo = Undo(replay)
        self.steps = Steps(replay, self.undo)
        self.waits = Waits(replay, self.undo)

    @staticmethod
    def bare(milestones: Sequence[float], on_news: Callable[[bool], None]) -> "Operations":
        secrets = Secrets()
        replay = Replay(Tally(milestones, on_news, secrets), secrets, Places())
        return Operations(replay, "https://job.invalid/callbacks/test")
