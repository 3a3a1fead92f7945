"""Runs a kubeconfig's ``exec`` plugin, by the protocol of client-go's credential plugins.

The plugin gets a request in the variable KUBERNETES_EXEC_INFO, and prints the credentials as JSON. Its
standard error is ours, since a login by device code prints its instructions there. It has no time limit,
since it may be waiting for a person.
"""

import json
import os
import subprocess
from datetime import datetime
from typing import Literal

from msgspec import Struct

from lbservice.base.documents import decode_as, parse_json
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import describe_os_error, printable, quoted
from lbservice.config import values
from lbservice.operator.kubeconfig import Table

_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")


class _Variable(Struct):
    name: str
    value: str | None = None


class _Plugin(Struct, rename="camel"):
    command: str
    api_version: str | None = None
    args: list[str] | None = None
    env: list[_Variable] | None = None
    install_hint: str | None = None
    interactive_mode: Literal["Never", "IfAvailable", "Always"] | None = None
    provide_cluster_info: str | None = None


class Issued(Struct, rename="camel"):
    """What a plugin gives: a token, a certificate and its key in PEM, or both."""

    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None


class _Answer(Struct, rename="camel"):
    api_version: str
    status: Issued


def run_plugin(settings: object, cluster_info: Table) -> Issued:
    """``settings`` is the user's ``exec`` table. It says whether the plugin is given ``cluster_info``."""
    with blaming("exec"):
        plugin = decode_as(settings, _Plugin)
    with blaming(f"its plugin {quoted(plugin.command)}"):
        if plugin.api_version not in _VERSIONS:
            raise BadInput(f"its apiVersion must be {' or '.join(_VERSIONS)}")
        output = _output_of(plugin, cluster_info)
        answer = decode_as(parse_json(output, "what it printed"), _Answer)
        if answer.api_version != plugin.api_version:
            raise BadInput(f"it answered in {quoted(answer.api_version)}, and not in {plugin.api_version}")
        issued = answer.status
        if not (issued.token or (issued.client_certificate_data and issued.client_key_data)):
            raise BadInput("it gave neither a token nor a certificate with its key")
        return issued


def _output_of(plugin: _Plugin, cluster_info: Table) -> bytes:
    is_interactive = os.isatty(0) and plugin.interactive_mode != "Never"
    if plugin.interactive_mode == "Always" and not is_interactive:
        raise BadInput("its interactiveMode is Always, but standard input is not a terminal")
    spec: Table = {"interactive": is_interactive}
    if values.boolean(plugin.provide_cluster_info or False):
        spec["cluster"] = cluster_info
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    variables = {variable.name: variable.value or "" for variable in plugin.env or []}
    try:
        finished = subprocess.run(
            [plugin.command, *(plugin.args or [])],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request, default=str)},
            stdin=None if is_interactive else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    except FileNotFoundError:
        hint = " ".join((plugin.install_hint or "").split())
        raise BadInput("it is not installed", printable(hint, 600)) from None
    except OSError as error:
        raise BadInput(f"it cannot be run: {describe_os_error(error)}") from None
    except ValueError as error:
        raise BadInput(f"its args or env cannot be passed to a program: {error}") from None
    if finished.returncode:
        raise BadInput(f"it failed with exit code {finished.returncode}")
    return finished.stdout
