"""What an operator needs to get into the admin site: its address, and a token."""

from dataclasses import replace
from pathlib import Path

from lbservice.base.address import Address
from lbservice.config.configuration import Configuration
from lbservice.config.load import SettingsLoader
from lbservice.config.settings import AdminSettings
from lbservice.store.folder import TOKEN_FILE, StateFolder


class Login:
    def __init__(
        self, folder: StateFolder, admin: AdminSettings, bound: Address, source: SettingsLoader
    ) -> None:
        self._folder = folder
        self._started_with = {"flags": source.words, "cwd": str(source.cwd)}
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound.host, bound.host)
        self.url = f"{'https' if admin.cert else 'http'}://{Address(host, bound.port)}"

    def describe(self, admin: AdminSettings) -> str:
        dashboard = admin.public_url or self.url
        return f"The dashboard is at {dashboard}/ and its token is in {self._token_file(admin)}"

    def own_token(self, admin: AdminSettings) -> str | None:
        """Blocks. The state folder's token, unless the settings name another."""
        if admin.token_file:
            self._folder.forget_token_problem()
            return None
        return self._folder.admin_token()

    def write_contact(self, admin: AdminSettings) -> None:
        """Blocks."""
        cert = str(admin.cert) if admin.cert else None
        self._folder.write_contact(
            {"url": self.url, "token_file": str(self._token_file(admin)), "cert": cert, **self._started_with}
        )

    def _token_file(self, admin: AdminSettings) -> Path:
        return admin.token_file or self._folder.path / TOKEN_FILE


def with_token(configuration: Configuration, token: str | None) -> Configuration:
    if token is None:
        return configuration
    return replace(configuration, admin_secrets=replace(configuration.admin_secrets, token=token))
