"""The settings, together with every file that they name."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from lbservice.config.admin_secrets import AdminSecrets, load_admin_secrets
from lbservice.config.credentials import Credentials, load_credentials
from lbservice.config.load import SettingsLoader
from lbservice.config.settings import PoolSettings, Settings


@dataclass(frozen=True, slots=True)
class Configuration:
    settings: Settings
    credentials: Mapping[str, Credentials]
    admin_secrets: AdminSecrets

    @classmethod
    def read(
        cls, source: SettingsLoader, running: Mapping[str, tuple[PoolSettings, Credentials]] | None = None
    ) -> "Configuration":
        """Blocks."""
        settings = source.load()
        credentials = {}
        for name, pool in settings.pools.items():
            # Files that a pool already uses are its credential watch's business. After --uid they may be
            # unreadable, and that must not stand in the way of an unrelated change.
            old = (running or {}).get(name)
            same = old is not None and _credential_inputs(old[0]) == _credential_inputs(pool)
            credentials[name] = old[1] if old and same else load_credentials(pool)
        return cls(settings, credentials, load_admin_secrets(settings.admin))


def _credential_inputs(pool: PoolSettings) -> object:
    check = replace(pool.check, path="", port=None, interval=0, timeout=0, fall=0, rise=0)
    return (check, pool.kubeconfig, pool.context, bool(pool.fleet), pool.discovery.type, pool.discovery.name)
