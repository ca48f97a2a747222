"""Loads agents the way that `adk` does, so that their functions have the same names."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._core.text import one_line

if TYPE_CHECKING:
    from google.adk.apps import App

FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
FOLDER_OR_SCRIPT = click.Path(exists=True, resolve_path=True, path_type=Path)


def load_agents(folder: Path) -> dict[str, Any]:
    """The agent or app of each agent folder in `folder`, or of `folder` if it is one itself.

    It may also be a Python file that has an `app` or a `root_agent`.
    """
    from google.adk.cli.utils.agent_loader import AgentLoader

    is_script = folder.is_file()
    if is_script and folder.suffix != ".py":
        raise click.ClickException(f"{folder} is neither a folder of agents nor a Python file.")
    loader = AgentLoader(str(folder.parent if is_script else folder))
    agents = {}
    for name in [folder.stem] if is_script else loader.list_agents():
        try:
            agents[name] = loader.load_agent(name)
        except Exception as error:
            cause = one_line(f"{type(error).__name__}: {error}")
            raise click.ClickException(f"Cannot load the agent {name}. {cause}") from None
    if not agents:
        raise click.ClickException(f"There is no agent.py in {folder} or in its folders.")
    return agents


def load_apps(folder: Path) -> dict[str, "App"]:
    """As `load_agents`, for a command that talks to them: a bare agent is put in an app."""
    from google.adk.apps import App

    warnings.filterwarnings("ignore", message=".*EXPERIMENTAL.*")
    return {
        name: loaded if isinstance(loaded, App) else App(name=name, root_agent=loaded)
        for name, loaded in load_agents(folder).items()
    }
