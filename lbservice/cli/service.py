"""``lbservice check-config``, and the reading of the service's own flags, which ``doctor`` shares."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from twisted.python.usage import UsageError

from lbservice.base.clock import Reactor
from lbservice.base.errors import BadInput, MissingFile, UserError, blaming
from lbservice.base.text import span
from lbservice.cli.host.fit import check_fit, state_dir_of
from lbservice.cli.oneshot import Network, run_once
from lbservice.cli.running import running_settings
from lbservice.config.configuration import Configuration
from lbservice.config.credentials import Credentials, NoFleetCredentials
from lbservice.config.files import read_text
from lbservice.config.flags import Flags, NoSettings
from lbservice.config.load import SettingsLoader
from lbservice.config.settings import PoolSettings
from lbservice.discovery.file import parse_server_file
from lbservice.discovery.membership import names_only_us
from lbservice.reporting.narration import describe_list
from lbservice.store.database import peek
from lbservice.store.folder import DATABASE_FILE
from lbservice.terminal.exits import Exit
from lbservice.terminal.output import note, say, write


def read_flags(words: Sequence[str]) -> SettingsLoader:
    """A lone word is taken for the file. With no settings at all, those of a running service are used."""
    flags = Flags()  # type: ignore[no-untyped-call]
    try:
        flags.parseOptions(["--config", *words] if words and not words[0].startswith("-") else list(words))
    except UsageError as error:
        raise BadInput(str(error)) from None
    try:
        return flags.source()
    except NoSettings:
        if (source := running_settings(flags["state-dir"])) is None:
            raise
    note("Using the settings of the service that is running.")
    return source


def write_json(document: object) -> None:
    write(json.dumps(document, indent=2, default=str), sys.stdout)


@contextmanager
def json_asked(words: Sequence[str], on_error: dict[str, Any]) -> Iterator[tuple[bool, list[str]]]:
    """Gives whether ``--json`` is among the words, and the others. With it, an error is also a document."""
    as_json = "--json" in words
    try:
        yield as_json, [word for word in words if word != "--json"]
    except UserError as error:
        if as_json:
            write_json(on_error | {"error": str(error)})
        raise


def _check_list_file(pool: PoolSettings) -> list[str]:
    """Returns warnings."""
    if (path := pool.discovery.path) is None:
        return []
    try:
        with blaming(pool.label("discovery.path")):
            found = parse_server_file(read_text(path), path, pool.discovery.port)
            if not (found.servers or found.default):
                raise BadInput(f"{path} holds no address", "write one host:port on each line")
    except MissingFile as error:
        return [f"{error}; discovery waits until it does"]
    return []


def _check_that_pools_have_servers(configuration: Configuration, state_dir: Path) -> None:
    """A kubeconfig that points at us supplies none, so then only the store can."""
    settings = configuration.settings
    pools = [
        p for p in settings.pools.values() if not (p.servers or p.default or p.discovery.needs_no_server)
    ]

    async def check(reactor: Reactor) -> None:
        for pool in pools:
            network = Network(reactor, pool, configuration.credentials[pool.name])
            (await network.starting_members(saved)).stop()
            if network.own_server and not network.servers:
                raise names_only_us(pool, network.own_server)

    if pools:
        saved = peek(state_dir / DATABASE_FILE)
        run_once(check)


def _pool_document(pool: PoolSettings, credentials: Credentials) -> dict[str, Any]:
    check, access = pool.check, credentials.access
    default = pool.default or credentials.kubeconfig_server
    held = {"client certificate": access.tls and access.tls.client_validity, "token": access.token}
    return {
        "listen": list(map(str, pool.listen)),
        "servers": list(map(str, pool.servers)),
        "default": str(default) if default else None,
        "policy": pool.policy,
        "connect_timeout": pool.connect_timeout,
        "drain_timeout": pool.drain_timeout,
        "check": {
            "type": credentials.check_type,
            "path": check.path if credentials.check_type.startswith("http") else None,
            **{key: getattr(check, key) for key in ("port", "interval", "timeout", "fall", "rise")},
        },
        "credentials": [name for name, is_held in held.items() if is_held],
        "discovery": pool.discovery.type,
        "fleet": pool.fleet,
        "warnings": [*credentials.warnings, *_check_list_file(pool)],
    }


def _print_pool(pool: PoolSettings, document: dict[str, Any], follows_clients: bool) -> None:
    check, servers = pool.check, describe_list(document["servers"], document["default"])
    path = f" of {check.path}" if document["check"]["path"] else ""
    say(f"{pool.name}: {' '.join(document['listen'])} -> {servers}")
    say(
        f"  {pool.policy}; connect_timeout {span(pool.connect_timeout)}; "
        f"drain_timeout {span(pool.drain_timeout)}"
    )
    say(
        f"  {document['check']['type']} check{path} every {span(check.interval)}; "
        f"timeout {span(check.timeout)}; fall {check.fall}; rise {check.rise}"
    )
    if follows_clients:
        say("  the check makes a TLS handshake too, once the clients are seen to speak TLS")
    held = ", ".join(document["credentials"]) or "none"
    say(f"  credentials: {held}; discovery: {pool.discovery.type}; fleet: {pool.fleet or 'off'}")
    for warning in document["warnings"]:
        say(f"  warning: {warning}")


def check_config(words: Sequence[str]) -> int:
    with json_asked(words, {"valid": False, "pools": {}}) as (as_json, flags):
        source = read_flags(flags)
        configuration = Configuration.read(source)
        settings, credentials = configuration.settings, configuration.credentials
        pools = {name: _pool_document(pool, credentials[name]) for name, pool in settings.pools.items()}
        _check_that_pools_have_servers(configuration, state_dir_of(settings, source))
        warnings = check_fit(settings, source.file)
        for concern in (concern for loaded in credentials.values() for concern in loaded.concerns):
            if isinstance(concern, NoFleetCredentials):
                raise concern
    admin, monitor = str(settings.admin.listen), str(settings.monitor) if settings.monitor else None
    if as_json:
        write_json(
            {
                "valid": True,
                "admin": admin,
                "monitor": monitor,
                "state_dir": settings.state_dir,
                "pools": pools,
                "warnings": warnings,
            }
        )
        return Exit.DONE
    say("The settings are valid.")
    say(f"admin: {admin}; state: {settings.state_dir}" + (f"; monitor: {monitor}" if monitor else ""))
    for name, pool in settings.pools.items():
        _print_pool(pool, pools[name], credentials[name].follows_clients)
    for warning in warnings:
        say(f"warning: {warning}")
    return Exit.DONE
