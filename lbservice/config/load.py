"""Turns a TOML file, or the same tables built from flags, into settings."""

import os
import re
import sys
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lbservice.base.address import Address, is_loopback, is_wildcard, parse_address
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import printable, quoted
from lbservice.config import values
from lbservice.config.fields import Fields
from lbservice.config.files import read_text
from lbservice.config.pools import POOL_KEYS, PathReader, pool_name, read_pool
from lbservice.config.settings import DEFAULT_ADMIN, AdminSettings, LogSettings, PoolSettings, Settings

MAX_POOLS = 100
TOP_KEYS = ["state_dir", "relay", "stop_grace", "admin", "log", "pools"]
ADMIN_KEYS = ["listen", "cert", "key", "token_file", "read_token_file", "public_url", "allow_plaintext"]
LOG_KEYS = ["level", "format", "connections"]

_CAPITAL_BOOLEAN = re.compile(r"^([ \t]*[\w.-]+[ \t]*=[ \t]*)(true|false)\b", re.IGNORECASE | re.MULTILINE)
_level = values.choice("debug", "info", "warning", "warn", "error")
_format = values.choice("text", "json")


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

    def load(self, environment: Mapping[str, str] = os.environ) -> Settings:
        flags = Fields(self.overrides, list(self.overrides))
        if self.file is None:
            settings = _read({"pools": self.pools}, self.cwd, self.labels, environment)
        else:
            document = parse_toml(read_text(self.file), self.file)
            with blaming(self.file):
                settings = _read(document, self.file.parent, {}, environment)
        admin, log = settings.admin, settings.log
        if listen := flags.get("--admin", values.listen_address, None):
            admin = replace(admin, listen=listen, listen_label="--admin")
        settings = replace(
            settings,
            state_dir=flags.get("--state-dir", _paths_from(self.cwd), settings.state_dir),
            relay=flags.get("--relay", _relay, settings.relay),
            admin=admin,
            log=LogSettings(
                flags.get("--log-level", _level, log.level),
                flags.get("--log-format", _format, log.format),
                flags.get("--log-connections", values.boolean, log.connections),
            ),
        )
        _check_listeners(settings)
        return settings


def parse_toml(text: str, source: object) -> dict[str, Any]:
    try:
        return tomllib.loads(_CAPITAL_BOOLEAN.sub(lambda found: found[1] + found[2].lower(), text))
    except (ValueError, RecursionError) as error:
        reminder = 'note that addresses, paths and durations need straight quotes, as in interval = "1s"'
        raise BadInput(f"{source} is not valid TOML: {printable(str(error))}", reminder) from None


def user_state_dir(environment: Mapping[str, str]) -> Path:
    if managed := environment.get("STATE_DIRECTORY"):
        return Path(managed.split(":")[0])
    return Path(os.path.expanduser(environment.get("XDG_STATE_HOME") or "~/.local/state"), "lbservice")  # noqa: PTH111


def _paths_from(folder: Path) -> PathReader:
    def read(value: object) -> Path:
        words = values.text(value)
        if not words.isprintable():
            raise BadInput(f"{quoted(words)} is not a path")
        # Links stay as they are: rotating a credential often means pointing one elsewhere.
        return folder / os.path.expanduser(words)  # noqa: PTH111

    return read


def _relay(value: object) -> str:
    relay = values.choice("auto", "fast", "plain")(value)
    if relay == "fast" and sys.platform != "linux":
        raise BadInput('"fast" needs Linux; use "plain"')
    return relay


def _read(
    document: object, folder: Path, labels: Mapping[str, str], environment: Mapping[str, str]
) -> Settings:
    top = Fields(document, TOP_KEYS, labels=labels)
    path = _paths_from(folder)
    log, usual = top.table("log", LOG_KEYS), Settings({}, folder / user_state_dir(environment))
    return Settings(
        pools=_read_pools(top, path, environment),
        state_dir=top.get("state_dir", path, usual.state_dir),
        admin=_read_admin(top.table("admin", ADMIN_KEYS, "listen"), path),
        log=LogSettings(
            log.get("level", _level, usual.log.level),
            log.get("format", _format, usual.log.format),
            log.get("connections", values.boolean, False),
        ),
        relay=top.get("relay", _relay, usual.relay),
        stop_grace=top.get("stop_grace", values.duration, usual.stop_grace),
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
        fields = Fields(table, POOL_KEYS, f"pools.{name}", top.labels)
        pools[name] = read_pool(name, fields, path, environment)
    return pools


def _read_admin(admin: Fields, path: PathReader) -> AdminSettings:
    if "key" in admin and "cert" not in admin:
        raise admin.error("key", "needs admin.cert")
    return AdminSettings(
        listen=admin.get("listen", values.listen_address, DEFAULT_ADMIN),
        cert=admin.get("cert", path, None),
        key=admin.get("key", path, None),
        token_file=admin.get("token_file", path, None),
        read_token_file=admin.get("read_token_file", path, None),
        public_url=admin.get("public_url", _public_url, None),
        allow_plaintext=admin.get("allow_plaintext", values.boolean, False),
    )


def _public_url(value: object) -> str:
    """As a browser would write it, with no slash at the end."""
    words = values.text(value)
    if not re.fullmatch(r"https?://[^/?#\s]+(/[A-Za-z0-9._~-]+)*/?", words, re.IGNORECASE):
        raise BadInput(f"{quoted(value)} is not a URL such as https://ops.example.net/lbservice")
    authority, url = str(parse_address(words)), urlsplit(words)
    authority = authority.removesuffix(":443" if url.scheme == "https" else ":80")
    return f"{url.scheme}://{authority}{url.path.rstrip('/')}"


def overlap(one: Address, other: Address) -> bool:
    if one.port != other.port or not one.port or (":" in one.host) != (":" in other.host):
        return False
    return one.host == other.host or is_wildcard(one.host) or is_wildcard(other.host)


def _check_listeners(settings: Settings) -> None:
    admin = settings.admin
    if not (is_loopback(admin.listen.host) or admin.cert or admin.allow_plaintext):
        raise BadInput(
            f"{admin.listen_label}: on {admin.listen} the token would cross the network in clear; "
            "set admin.cert and admin.key, or admin.allow_plaintext"
        )
    listeners = [(admin.listen, admin.listen_label)]
    for pool in settings.pools.values():
        listeners += [(address, pool.label("listen")) for address in pool.listen]
    for (first, first_label), (second, second_label) in combinations(listeners, 2):
        if overlap(first, second):
            raise BadInput(
                f"{second_label}: {second} is taken by {first_label} ({first})", "choose another port"
            )
