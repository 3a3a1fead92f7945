"""Turns a TOML file, or the same tables built from flags, into settings."""

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from lbservice.base.address import Address, is_loopback, is_wildcard
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.files import read_text
from lbservice.config.hints import hints_for
from lbservice.config.places import user_state_dir
from lbservice.config.pools import CHECK_KEYS, DISCOVERY_KEYS, POOL_KEYS, PathReader, pool_name, read_pool
from lbservice.config.settings import AdminSettings, LogSettings, PoolSettings, Settings
from lbservice.config.structure import check_toml_structure

MAX_POOLS = 100
TOP_KEYS = ["state_dir", "relay", "stop_grace", "admin", "monitor", "log", "pools"]
ADMIN_KEYS = ["listen", "cert", "key", "token_file", "read_token_file", "public_url", "allow_plaintext"]
LOG_KEYS = ["level", "format", "connections"]
_HINTS = hints_for(
    {
        "at the top of the file": TOP_KEYS,
        "in [pools.NAME]": POOL_KEYS,
        "in [pools.NAME.check]": CHECK_KEYS,
        "in [pools.NAME.discovery]": DISCOVERY_KEYS,
        "in [admin]": ADMIN_KEYS,
        "in [log]": LOG_KEYS,
    }
)

_TOML_IN_BRIEF = (
    'write one key = value a line; words and durations need straight quotes, as in interval = "1s"'
)
# Letter case makes no difference in our settings, but TOML knows only "true" and "false".
_CAPITAL_BOOLEAN = re.compile(r"^([ \t]*[\w.-]+[ \t]*=[ \t]*)(true|false)\b", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True, slots=True)
class SettingsLoader:
    """Where the settings come from. It is kept, so that a reload reads the same thing again."""

    file: Path | None
    cwd: Path
    # Without a file: the pools' tables that the flags describe, and which flag stands for which setting.
    pools: Mapping[str, Any] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    # The flags that work beside a file, and win over it.
    overrides: Mapping[str, object] = field(default_factory=dict)
    # All the flags, from which a command can make this loader again.
    words: tuple[str, ...] = ()

    def load(self, environment: Mapping[str, str] = os.environ) -> Settings:
        if self.file is None:
            settings = _read({"pools": self.pools}, self.cwd, self.labels, environment)
        else:
            document = parse_toml(read_text(self.file), self.file)
            with blaming(self.file):
                settings = _read(document, self.file.parent, {}, environment)
        log = replace(settings.log, **self._flags(LogSettings, "--log-"))
        settings = replace(settings, log=log, **self._flags(Settings, "--"))
        flags = Fields(self.overrides, self.overrides)
        if "--monitor" in flags:
            monitor = flags.get("--monitor", values.listen_address_or_off, settings.monitor)
            settings = replace(settings, monitor=monitor, monitor_label="--monitor")
        if listen := flags.get("--admin", values.listen_address, None):
            settings = replace(settings, admin=replace(settings.admin, listen=listen, listen_label="--admin"))
        _check_listeners(settings)
        return settings

    def _flags(self, kind: type, prefix: str) -> dict[str, Any]:
        """The settings of this kind that flags give, such as ``state_dir`` by ``--state-dir``."""
        flags = {flag.removeprefix(prefix).replace("-", "_"): flag for flag in self.overrides}
        table = {key: self.overrides[flag] for key, flag in flags.items()}
        return Fields(table, table, labels=flags).declared(kind, _paths_from(self.cwd))


def parse_toml(text: str, source: object) -> dict[str, Any]:
    with blaming(source):
        check_toml_structure(text)
    text = _CAPITAL_BOOLEAN.sub(lambda found: found[1] + found[2].lower(), text)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{source} is not valid TOML: {printable(str(error))}", _TOML_IN_BRIEF) from None


def _paths_from(folder: Path) -> PathReader:
    def read(value: object) -> Path:
        words = values.text(value)
        if "-----BEGIN" in words:
            raise BadInput("it holds PEM text", "save that in a file, and give the file's path")
        if not words.isprintable():
            raise BadInput(f"{quoted(words)} is not a path")
        # Links stay as they are: rotating a credential often means pointing one elsewhere.
        return folder / os.path.expanduser(words)  # noqa: PTH111

    return read


def _read(
    document: object, folder: Path, labels: Mapping[str, str], environment: Mapping[str, str]
) -> Settings:
    top = Fields(document, TOP_KEYS, labels=labels, hints=_HINTS)
    path = _paths_from(folder)
    admin = top.table("admin", ADMIN_KEYS, "listen")
    if "key" in admin and "cert" not in admin:
        raise admin.error("key", "needs admin.cert")
    return Settings(
        pools=_read_pools(top, path, environment),
        admin=AdminSettings(**admin.declared(AdminSettings, path)),
        monitor=top.table("monitor", ["listen"], "listen").get("listen", values.listen_address_or_off, None),
        log=LogSettings(**top.table("log", LOG_KEYS).declared(LogSettings, path)),
        **{"state_dir": folder / user_state_dir(environment), **top.declared(Settings, path)},
    )


def _read_pools(top: Fields, path: PathReader, environment: Mapping[str, str]) -> dict[str, PoolSettings]:
    tables = top.raw("pools")
    if not (tables and isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise top.error("pools", "give each pool a table of its own, such as [pools.api]")
    if len(tables) > MAX_POOLS:
        raise top.error("pools", f"more than the limit of {MAX_POOLS}")
    pools = {}
    for typed, table in tables.items():
        with blaming("pools"):
            name = pool_name(typed)
        if name in pools:
            raise top.error("pools", f"{name} is given twice, in different spellings")
        fields = Fields(table, POOL_KEYS, f"pools.{name}", top.labels, hints=_HINTS)
        pools[name] = read_pool(name, fields, path, environment)
    return pools


def overlap(one: Address, other: Address) -> bool:
    if one.port != other.port or not one.port or (":" in one.host) != (":" in other.host):
        return False
    return one.host == other.host or is_wildcard(one.host) or is_wildcard(other.host)


def _check_listeners(settings: Settings) -> None:
    admin = settings.admin
    if not (is_loopback(admin.listen.host) or admin.cert or admin.allow_plaintext):
        raise BadInput(
            f"{admin.listen_label}: on {admin.listen} the token would cross the network in clear; "
            "in a settings file, set admin.cert and admin.key, or admin.allow_plaintext. "
            "For metrics and probes alone, use monitor.listen (--monitor)"
        )
    listeners = [(admin.listen, admin.listen_label)]
    if settings.monitor:
        listeners.append((settings.monitor, settings.monitor_label))
    for pool in settings.pools.values():
        listeners += [(address, pool.label("listen")) for address in pool.listen]
    for (first, first_label), (second, second_label) in combinations(listeners, 2):
        if overlap(first, second):
            raise BadInput(
                f"{second_label}: {second} is taken by {first_label} ({first})", "choose another port"
            )
