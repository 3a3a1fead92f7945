"""Finds the settings of a service that is running, for a command that was given none."""

from pathlib import Path

from lbservice.base.errors import UserError
from lbservice.cli.client import Client, contact_in, state_folders
from lbservice.config.flags import Flags
from lbservice.config.load import SettingsLoader


def running_settings(state_dir: str | None) -> SettingsLoader | None:
    """The service leaves its flags in its state folder. They count only while it answers."""
    for folder in state_folders(state_dir):
        contact = contact_in(folder)
        if contact.flags is None:
            continue
        try:
            Client(None, str(folder), None, None).call("GET", "/api/pools")
        except UserError:
            continue
        flags = Flags()  # type: ignore[no-untyped-call]
        # The service may have taken its folder from an environment that this command lacks.
        flags.parseOptions([*contact.flags, "--state-dir", str(folder.absolute())])
        return flags.source(Path(contact.cwd))
    return None
