"""Loads agents the way that `adk` does, so that their functions have the same names."""

from pathlib import Path
from typing import Any

import click

from .._model.text import one_line

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


def load_agents(folder: Path) -> dict[str, Any]:
    """The agent or app of each agent folder in `folder`, or of `folder` if it is one itself."""
    from google.adk.cli.utils.agent_loader import AgentLoader

    loader = AgentLoader(str(folder))
    agents = {}
    for name in loader.list_agents():
        try:
            agents[name] = loader.load_agent(name)
        except Exception as error:
            cause = one_line(f"{type(error).__name__}: {error}")
            raise click.ClickException(f"Cannot load the agent {name}. {cause}") from None
    if not agents:
        raise click.ClickException(f"There is no agent.py in {folder} or in its folders.")
    return agents
