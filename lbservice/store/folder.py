"""The state folder: making it, locking it, and the small files in it. All of it blocks."""

import fcntl
import json
import os
import secrets
from contextlib import suppress
from pathlib import Path

from lbservice.base.errors import BadInput
from lbservice.base.text import describe_os_error
from lbservice.config.files import read_token

TOKEN_FILE = "admin-token"
CONTACT_FILE = "admin.json"
DATABASE_FILE = "lbservice.db"


class StateFolder:
    """``owner`` is the uid and gid that the process is about to become, which must own what we make."""

    def __init__(self, path: Path, owner: tuple[int, int] | None = None) -> None:
        self.path = path
        self.warnings: list[str] = []
        self._owner = owner

    def claim(self) -> None:
        """Make and lock the folder. If that fails the proxy still runs, unless another process has it."""
        try:
            is_new = not self.path.exists()
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_new or not any(self.path.iterdir()):
                with suppress(OSError):
                    self.path.chmod(0o700)
                    self._give_to_owner(self.path)
            # Held for as long as the process lives. Locking the folder itself works on a read-only disk.
            fcntl.flock(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BadInput(
                f"state_dir: another lbservice is using {self.path}; stop it, or choose another --state-dir"
            ) from None
        except OSError as error:
            self.warnings.append(f"the state folder {self.path} cannot be used: {describe_os_error(error)}")

    def admin_token(self) -> str:
        """Generated at the first start. If it cannot be written, nobody knows it and nobody can log in."""
        path = self.path / TOKEN_FILE
        token = secrets.token_urlsafe(32)
        try:
            if path.exists() and path.stat().st_size:
                return read_token(path)
            self._write(path, token + "\n")
        except (OSError, BadInput) as error:
            cause = describe_os_error(error) if isinstance(error, OSError) else error
            self.warnings.append(f"nobody can log in, since the admin token in {path} is not usable: {cause}")
        return token

    def write_contact(self, contact: dict[str, str | None]) -> None:
        """Tell the command line where the admin site is."""
        with suppress(OSError):
            self._write(self.path / CONTACT_FILE, json.dumps(contact) + "\n")

    def _write(self, path: Path, text: str) -> None:
        draft = path.with_name(f".{path.name}.new")
        draft.unlink(missing_ok=True)
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self._give_to_owner(draft)
        draft.replace(path)

    def _give_to_owner(self, path: Path) -> None:
        if self._owner is not None:
            os.chown(path, *self._owner, follow_symlinks=False)
