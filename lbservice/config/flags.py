"""The flags of ``twistd lbservice``, which ``run``, ``check-config`` and ``doctor`` share."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from twisted.python import usage

from lbservice.base.errors import BadInput
from lbservice.base.text import quoted
from lbservice.config.fields import Fields, fold
from lbservice.config.load import SettingsLoader
from lbservice.config.pools import CHECK_KEYS, DISCOVERY_KEYS, POOL_KEYS, pool_name
from lbservice.config.values import nearest

USUAL_FILES = (Path("lbservice.toml"), Path("/etc/lbservice/lbservice.toml"))

EXAMPLE = """\
no settings: there is no ./lbservice.toml or /etc/lbservice/lbservice.toml. Give flags:

    twistd -n lbservice --server 10.0.0.1:6443 --server 10.0.0.2:6443 --ca ca.crt
    twistd -n lbservice --kubeconfig /etc/kubernetes/kubelet.conf

or write lbservice.toml:

    [pools.api]
    listen = "127.0.0.1:7445"
    servers = ["10.0.0.1:6443", "10.0.0.2:6443"]
    check.ca = "ca.crt"
"""

# Each flag that describes the one pool, and the setting that it stands for.
_POOL_FLAGS = {
    "listen": "listen",
    "server": "servers",
    "default": "default",
    "policy": "policy",
    "in-cluster": "in_cluster",
    "kubeconfig": "kubeconfig",
    "fleet": "fleet",
    "pods": "pods",
    "steer": "steer",
    "check": "check.type",
    "check-path": "check.path",
    "ca": "check.ca",
    "cert": "check.cert",
    "key": "check.key",
    "token-file": "check.token_file",
    "insecure": "check.insecure",
}
_OVERRIDES = ("admin", "monitor", "state-dir", "relay", "log-level", "log-format", "log-connections")
# What curl, etcdctl, kubectl and HAProxy call some flags.
_OTHER_NAMES = {
    "ca": "cacert ca-file certificate-authority",
    "cert": "cert-file client-certificate",
    "key": "key-file client-key",
    "token-file": "token",
    "insecure": "insecure-skip-tls-verify",
    "listen": "bind port",
    "server": "backend endpoints upstream",
    "log-level": "verbose debug",
}


class NoSettings(BadInput):
    """No flag describes a pool, and there is no file in the usual places."""


def _hint_for(typed: str, known: Mapping[str, str]) -> str:
    flags = {fold(word): flag for flag, words in _OTHER_NAMES.items() for word in words.split()}
    settings = {fold(key): f"check.{key}" for key in CHECK_KEYS} | {fold(key): key for key in POOL_KEYS}
    for table, keys in (("check", CHECK_KEYS), ("discovery", DISCOVERY_KEYS)):
        settings |= {fold(table + key): f"{table}.{key}" for key in keys}
    flags = {fold(key.replace(".", "")): flag for flag, key in _POOL_FLAGS.items()} | flags
    if typed not in flags and typed in settings:
        return f"set {settings[typed]} in a settings file, and give that with --config"
    flag = flags.get(typed) or known.get(nearest(typed, known) or "")
    return f"did you mean --{flag}?" if flag else "see --help"


class Flags(usage.Options):
    synopsis = "[--config FILE | --server HOST:PORT ... | --kubeconfig FILE] [options]"
    longdesc = "A failover load balancer for Kubernetes API servers, etcd and other TCP services."

    optParameters = (
        (
            "config",
            None,
            None,
            "The settings file, in TOML. Without it, the flags describe one pool. With no such flags either,"
            " ./lbservice.toml or /etc/lbservice/lbservice.toml is read.",
        ),
        ("name", None, None, "The pool's name [default: api]."),
        ("default", None, None, "The default server, as host:port. It is used when no listed server works."),
        (
            "policy",
            None,
            None,
            "How to choose servers: failover (the default) uses one at a time, "
            "and spread uses all the good ones.",
        ),
        (
            "kubeconfig",
            None,
            None,
            "Discover the API servers through this kubeconfig. Its server becomes the default server, and "
            "health checks use its credentials.",
        ),
        (
            "check",
            None,
            None,
            "The type of health check: tcp, tls, http or https. The default is https if you give a TLS flag, "
            "such as --ca, or --check-path. Otherwise it is tcp, and a TLS handshake is added once clients "
            "are seen to speak TLS.",
        ),
        ("check-path", None, None, "The path that HTTP health checks ask for [default: /readyz]."),
        ("ca", None, None, "The CA bundle with which health checks verify the servers' certificates."),
        ("cert", None, None, "A file with the client certificate for health checks, and its chain."),
        ("key", None, None, "The client certificate's key, if that is in another file."),
        ("token-file", None, None, "A file with a bearer token for health checks. Needs --ca."),
        (
            "admin",
            None,
            None,
            "Where the admin site (the dashboard and the API) listens [default: 127.0.0.1:9180].",
        ),
        (
            "monitor",
            None,
            None,
            "An address at which to serve /metrics, /healthz and /readyz, with no token [default: off].",
        ),
        (
            "state-dir",
            None,
            None,
            "The state folder, for the history, the drains and the admin token "
            "[default: ~/.local/state/lbservice].",
        ),
        (
            "relay",
            None,
            None,
            "How to relay bytes: fast (Linux only), plain, or auto (the default) for fast where it works.",
        ),
        ("log-level", None, None, "How much to log: debug, info (the default), warning or error."),
        ("log-format", None, None, "The log's format: text (the default) or json."),
    )
    optFlags = (
        (
            "in-cluster",
            None,
            "When running in a pod, use the pod's service account in place of a kubeconfig.",
        ),
        ("insecure", None, "Do not verify servers' certificates in health checks."),
        ("fleet", None, "Join the fleet: obey orders such as lbservice drain --fleet, and report back."),
        ("pods", None, "Steer pods' connections to a good API server. Needs CAP_NET_ADMIN and CAP_NET_RAW."),
        (
            "take-over",
            None,
            "Replace the lbservice that is running with this state folder, and keep its connections open.",
        ),
        ("log-connections", None, "Log a line as each connection ends."),
    )

    def opt_listen(self, address: str) -> None:
        """The address at which to listen for clients; repeatable [default: 127.0.0.1:7445]."""
        self.setdefault("listen", []).append(address)

    def opt_server(self, address: str) -> None:
        """A server to send clients to, as host:port; repeatable."""
        self.setdefault("server", []).append(address)

    def opt_steer(self, address: str) -> None:
        """Steer this node's connections to this host:port straight to a good server; repeatable."""
        self.setdefault("steer", []).append(address)

    def parseOptions(self, options: Sequence[str] | None = None) -> None:
        self._words = [self._respell(word) for word in options or ()]
        for flag, value in pairwise(self._words):
            if f"{flag[2:]}=" in self.longOpt and flag.startswith("--") and value.startswith("--"):
                raise BadInput(f"{flag} needs a value, but {value.partition('=')[0]} follows it")
        super().parseOptions(None if options is None else self._words)  # type: ignore[no-untyped-call]

    def parseArgs(self, *stray: str) -> None:
        if not stray:
            return
        before = self._words[: len(self._words) - len(stray)][-1:]
        if stray[0].startswith(("\u2013", "\u2014")):
            fix = "a flag starts with two plain hyphens"
        elif before and before[0].startswith("--") and before[0][2:] in self.longOpt:
            fix = f"{before[0]} takes no value"
        elif stray[0].endswith(".toml"):
            fix = "put --config before it"
        else:
            fix = (
                "put a list in quotes, or repeat the flag"
                if before
                else "put its flag before it, such as --server"
            )
        raise BadInput(f"{quoted(stray[0])} follows no flag", fix)

    def _respell(self, word: str) -> str:
        typed, equals, value = word.strip().partition("=")
        known = {fold(name): name for name in (option.rstrip("=") for option in self.longOpt)}
        if re.match(r"-\w\w", typed) and fold(typed) in known:
            raise BadInput(f"unknown flag {quoted(typed)}; did you mean --{known[fold(typed)]}?")
        if not typed.startswith("--") or typed == "--":
            return word
        if fold(typed) not in known:
            raise BadInput(f"unknown flag {quoted(typed)}", _hint_for(fold(typed), known))
        return f"--{known[fold(typed)]}{equals}{value}"

    def source(self, cwd: Path | None = None) -> SettingsLoader:
        cwd, words = cwd or Path.cwd(), tuple(self._words)
        overrides = {f"--{flag}": self[flag] or None for flag in _OVERRIDES}
        given = [flag for flag in ("name", *_POOL_FLAGS) if self.get(flag)]
        if self["config"] and given:
            raise BadInput(f"--{given[0]} cannot be combined with --config; put it in the file")
        if not given:
            usual = [file for file in USUAL_FILES if (cwd / file).exists()]
            files = [Path(self["config"].strip())] if self["config"] else usual
            if not files:
                raise NoSettings(EXAMPLE)
            return SettingsLoader(cwd / files[0], cwd, overrides=overrides, words=words)

        name = Fields({"--name": self["name"]}, ["--name"]).get("--name", pool_name, "api")
        pool: dict[str, Any] = {"check": {}}
        for flag, setting in _POOL_FLAGS.items():
            if flag in given:
                table, _, key = setting.rpartition(".")
                (pool[table] if table else pool)[key] = self[flag]
        labels = {f"pools.{name}.{setting}": f"--{flag}" for flag, setting in _POOL_FLAGS.items()}
        return SettingsLoader(None, cwd, {name: pool}, labels, overrides, words)
