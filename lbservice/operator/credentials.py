"""The CA that a context trusts and the credentials of its user, by kubectl's rules."""

import base64
import math
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from lbservice.base.documents import decode_as
from lbservice.base.errors import BadInput, blaming
from lbservice.base.text import quoted
from lbservice.config import values
from lbservice.config.files import LARGEST_PEM, check_token, read_file, read_token
from lbservice.config.kubeconfig import inline_data
from lbservice.net.tls import Pem
from lbservice.operator.exec_plugin import run_plugin
from lbservice.operator.kubeconfig import KubeContext, Table

_EXTENSION_FOR_PLUGINS = "client.authentication.k8s.io/exec"


@dataclass(frozen=True, slots=True)
class UserCredentials:
    token: str | None = field(repr=False)
    cert: Pem | None
    key: Pem | None
    # In wall time. Only a plugin says when its credentials expire.
    expires_at: float = math.inf


class _AuthProvider(Struct):
    name: str
    config: dict[str, str | None] | None = None


def authority_of(context: KubeContext) -> Pem | None:
    return _pem(context.cluster, "certificate-authority")


def credentials_of(context: KubeContext) -> UserCredentials:
    """Runs the user's plugin, unless the kubeconfig itself has a token or a certificate."""
    user = context.user
    if "username" in user or "password" in user:
        raise BadInput("API servers no longer take a username and password", "use a token or a certificate")
    token, cert, key = _token(user), _pem(user, "client-certificate"), _pem(user, "client-key")
    if token or cert or "exec" not in user:
        return UserCredentials(token, cert, key)
    issued = run_plugin(user["exec"], _cluster_info(context))
    if issued.client_certificate_data and issued.client_key_data:
        cert = Pem(issued.client_certificate_data.encode(), "its plugin's clientCertificateData")
        key = Pem(issued.client_key_data.encode(), "its plugin's clientKeyData")
    token = check_token(issued.token, "its plugin's token") if issued.token else None
    expiry = issued.expiration_timestamp
    return UserCredentials(token, cert, key, expiry.timestamp() if expiry else math.inf)


def _pem(table: Table, key: str) -> Pem | None:
    if data := table.get(f"{key}-data"):
        with blaming(f"{key}-data"):
            return Pem(inline_data(data), f"its {key}-data")
    if path := table.get(key):
        return Pem(read_file(Path(path), LARGEST_PEM), path)
    return None


def _token(user: Table) -> str | None:
    if "auth-provider" in user:
        provider = decode_as(user["auth-provider"], _AuthProvider)
        if provider.name != "oidc":
            raise BadInput(
                f"the auth-provider {quoted(provider.name)} is not supported", "use an exec plugin"
            )
        return check_token((provider.config or {}).get("id-token") or "", "its id-token")
    if "tokenFile" in user:
        return read_token(Path(user["tokenFile"]))
    return check_token(values.text(user["token"]), "its token") if "token" in user else None


def _cluster_info(context: KubeContext) -> Table:
    """What kubectl tells a plugin about the cluster. It leaves out the values that are not set."""
    ca = authority_of(context)
    info = {
        "server": context.url,
        "tls-server-name": context.cluster.get("tls-server-name"),
        "insecure-skip-tls-verify": not context.verifies,
        "certificate-authority-data": ca and base64.b64encode(ca.data).decode(),
        "proxy-url": context.cluster.get("proxy-url"),
    }
    extensions = decode_as(context.cluster.get("extensions", []), list[Table])
    config = next((e.get("extension") for e in extensions if e.get("name") == _EXTENSION_FOR_PLUGINS), None)
    return {key: value for key, value in info.items() if value} | {"config": config}
