"""`adk-longrun init`."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import click

_PACKAGE = Path(__file__).resolve().parents[1]


def _samples() -> list[Path]:
    packaged = _PACKAGE / "_samples"
    if packaged.is_dir():
        return sorted(packaged.iterdir())
    checkout = _PACKAGE.parents[1]  # An editable install.
    return [checkout / ".env.example", *sorted((checkout / "agents").iterdir())]


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def init(folder: Path) -> None:
    """Copy the sample agents into DIR. Whatever is there already is kept."""
    leftovers = shutil.ignore_patterns("__pycache__", ".adk", ".env", "*.session.json")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for source in _samples():
            target = folder / source.name
            if not (source.name == ".env.example" or (source / "agent.py").exists()):
                continue
            if target.exists() or target.is_symlink():
                click.echo(f"kept    {target} (it exists)")
                continue
            if source.is_dir():
                shutil.copytree(source, target, ignore=leftovers, copy_function=shutil.copyfile)
            else:
                shutil.copyfile(source, target)
            click.echo(f"created {target}")
    except OSError as error:
        raise click.ClickException(f"Cannot copy the samples to {folder}: {error}") from None
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    agent = join([str(folder / "export_agent")])
    click.echo(f'\nTry: adk run {agent} "Export my data to CSV"')
