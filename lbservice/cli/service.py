"""The commands that take the service's own flags."""

import sys
from collections.abc import Sequence

from twisted.python.usage import UsageError

from lbservice.base.errors import BadInput
from lbservice.base.text import span
from lbservice.cli.exits import Exit
from lbservice.cli.output import say
from lbservice.config.configuration import Configuration
from lbservice.config.flags import Flags
from lbservice.config.load import SettingsLoader
from lbservice.reporting.narration import describe_list


def read_flags(words: Sequence[str]) -> SettingsLoader:
    """A lone word is taken for the file."""
    flags = Flags()  # type: ignore[no-untyped-call]
    try:
        flags.parseOptions(["--config", *words] if words and not words[0].startswith("-") else list(words))
    except UsageError as error:
        raise BadInput(str(error)) from None
    return flags.source()


def run(words: Sequence[str]) -> int:
    from twisted.scripts import twistd

    sys.argv = ["twistd", "--nodaemon", "--pidfile=", "lbservice", *words]
    twistd.run()
    return Exit.DONE


def check_config(words: Sequence[str]) -> int:
    configuration = Configuration.read(read_flags(words))
    settings = configuration.settings
    say("The settings are valid.")
    say(f"admin: {settings.admin.listen}; state: {settings.state_dir}")
    for name, pool in settings.pools.items():
        credentials, check = configuration.credentials[name], pool.check
        servers = describe_list(pool.servers, pool.default or credentials.kubeconfig_server)
        path = f" of {check.path}" if credentials.check_type.startswith("http") else ""
        say(f"{name}: {' '.join(map(str, pool.listen))} -> {servers}")
        say(
            f"  {pool.policy}; connect_timeout {span(pool.connect_timeout)}; "
            f"drain_timeout {span(pool.drain_timeout)}"
        )
        say(
            f"  {credentials.check_type} check{path} every {span(check.interval)}; "
            f"timeout {span(check.timeout)}; fall {check.fall}; rise {check.rise}"
        )
        tls, token = credentials.access.tls, credentials.access.token
        held = ["client certificate"] * bool(tls and tls.client_expiry) + ["token"] * bool(token)
        shown = ", ".join(held) or "none"
        say(f"  credentials: {shown}; discovery: {pool.discovery.type}; fleet: {pool.fleet or 'off'}")
        for warning in credentials.warnings:
            say(f"  warning: {warning}")
    return Exit.DONE
