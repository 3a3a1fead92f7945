"""The state folder: making it, locking it, and the small files in it. All of it blocks."""

import fcntl
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lbservice.base.errors import BadInput
from lbservice.base.text import describe_os_error
from lbservice.config.files import read_token

TOKEN_FILE = "admin-token"
CONTACT_FILE = "admin.json"
DATABASE_FILE = "lbservice.db"


class FolderInUse(BadInput):
    pass


class StateFolder:
    """``owner`` is the uid and gid that the process is about to become, which must own what we make."""

    def __init__(self, path: Path, owner: tuple[int, int] | None = None) -> None:
        self.path = path
        # The folder itself, open and locked for as long as the process lives. That works on a read-only disk.
        self.lock: int | None = None
        self._owner = owner
        self._folder_problem: str | None = None
        self._token_problem: str | None = None

    @property
    def warnings(self) -> list[str]:
        return [problem for problem in (self._folder_problem, self._token_problem) if problem]

    def claim(self) -> None:
        """Make and lock the folder. If that fails the proxy still runs, unless another process has it."""
        try:
            is_new = not self.path.exists()
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if is_new or not any(self.path.iterdir()):
                with suppress(OSError):
                    self.path.chmod(0o700)
                    self.give_to_owner(self.path)
            with self.opened() as fd:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self.lock, self._folder_problem = os.dup(fd), None
        except BlockingIOError:
            raise FolderInUse(
                f"state_dir: another lbservice is using {self.path}",
                "stop it, or choose another --state-dir, or replace it with --take-over",
            ) from None
        except OSError as error:
            self._folder_problem = f"the state folder {self.path} cannot be used: {describe_os_error(error)}"

    @contextmanager
    def opened(self) -> Iterator[int]:
        fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            yield fd
        finally:
            os.close(fd)

    def admin_token(self) -> str | None:
        """Generated if there is none. None if it can be neither read nor written."""
        path = self.path / TOKEN_FILE
        try:
            if not (path.exists() and path.stat().st_size):
                self._write(path, secrets.token_urlsafe(32) + "\n")
            token, self._token_problem = read_token(path), None
        except (OSError, BadInput) as error:
            cause = describe_os_error(error) if isinstance(error, OSError) else error
            self._token_problem = (
                f"nobody can log in with the admin token in {path}, since it is not usable: {cause}; "
                "correct that, and send SIGHUP"
            )
            return None
        return token

    def forget_token_problem(self) -> None:
        self._token_problem = None

    def write_contact(self, contact: dict[str, object]) -> None:
        """Tell the command line where the admin site is, and how the service was started."""
        path, text = self.path / CONTACT_FILE, json.dumps(contact) + "\n"
        with suppress(OSError):
            # A handover does not wait for the disk to write what it holds already.
            if not path.exists() or path.read_bytes() != text.encode():
                self._write(path, text)

    def _write(self, path: Path, text: str) -> None:
        draft = path.with_name(f".{path.name}.new")
        draft.unlink(missing_ok=True)
        with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        self.give_to_owner(draft)
        draft.replace(path)

    def give_to_owner(self, path: Path) -> None:
        if self._owner is not None:
            os.chown(path, *self._owner, follow_symlinks=False)
