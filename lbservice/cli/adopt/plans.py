"""The steps that put a kubelet behind lbservice, and those that take it out again."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, Refused, UserError
from lbservice.base.text import plural
from lbservice.cli.adopt import kubelet
from lbservice.cli.adopt.kubelet import Kubeconfig, Target, attempts, ips_of, replace_file
from lbservice.cli.adopt.service import UNITS, Service, api_servers
from lbservice.cli.adopt.steps import Step
from lbservice.cli.host.units import systemctl
from lbservice.config.credentials import IN_CLUSTER_NAMES
from lbservice.config.files import read_file, read_text
from lbservice.net.sockets import reaches
from lbservice.terminal.output import note


class _Record(msgspec.Struct):
    """What ``adopt`` added to the node, so that ``--undo`` takes away no more."""

    settings: str | None = None
    started: bool = False


def _is_this_host(server: Address) -> bool:
    ends = [Address(ip, server.port) for ip in ips_of(server.host)]
    return any(reaches(end, Address(anywhere, end.port)) for end in ends for anywhere in ("0.0.0.0", "::"))


def _writing(title: str, path: Path, content: bytes | None, like: Path | None = None) -> Step:
    """None removes the file."""
    before = read_file(path) if path.exists() else None

    def put(content: bytes | None) -> None:
        if content is None:
            path.unlink(missing_ok=True)
        else:
            path.parent.mkdir(exist_ok=True)
            replace_file(path, content, like)

    return Step(title, partial(put, content), partial(put, before))


class Plan:
    """Making one changes nothing."""

    def __init__(self, arguments: Namespace) -> None:
        self._pool_name, self._force, self._limit = arguments.pool, arguments.force, arguments.timeout
        self._kubeconfig = Kubeconfig.of_kubelet(arguments.kubeconfig.absolute())
        self._backup = Path(f"{self._kubeconfig.path}.before-lbservice")
        self._service = service = Service()
        self._record_file = service.file.with_name("adopted.json")
        self._record, self._has_restarted = _Record(), False
        with suppress(BadInput, msgspec.DecodeError):
            self._record = msgspec.json.decode(read_file(self._record_file), type=_Record)
        if service.file.exists():
            self._read_settings()
        self._is_adopted = service.is_named_by(self._kubeconfig)

    def _read_settings(self) -> None:
        self._service.read_settings(self._kubeconfig.path, self._pool_name)

    def _refuse(self, reason: str) -> None:
        if not self._force:
            raise Refused(reason, "nothing was changed; to go ahead anyway, add --force")

    def _restarting_kubelet(self, server: Address) -> Iterator[Step]:
        def restart() -> None:
            self._has_restarted = True
            kubelet.restart(self._limit)

        yield Step("Restart the kubelet", restart)
        arrival = partial(kubelet.wait_for_connection, server, self._limit)
        yield Step(f"Wait for it to connect to {server}", arrival)

    def _repointing(self, server: Address, content: Callable[[], bytes]) -> Iterator[Step]:
        path, old = self._kubeconfig.path, read_file(self._kubeconfig.path)

        def put_back() -> None:
            replace_file(path, old, path)
            if self._has_restarted:
                kubelet.restart(self._limit)

        title = f"Point {path} at {server}, in place of {self._kubeconfig.server}"
        yield Step(title, lambda: replace_file(path, content(), path), put_back)
        yield from self._restarting_kubelet(server)

    # Adopting

    def adopting(self) -> Iterator[Step]:
        service, path, old = self._service, self._kubeconfig.path, self._kubeconfig.server
        listed = self._ask_for_servers()
        if self._is_adopted:
            yield from self._starting(listed, None)
            # If not, an earlier run was cut short, or the service was stopped.
            if not (service.was_running and kubelet.connections_to(old)):
                yield Step(f"Test a request through {old}", partial(self._prove, None))
                yield from self._restarting_kubelet(old)
            return
        self._check_node(listed)
        is_balancer = old not in listed and _is_this_host(old)
        yield from self._starting(listed, None if is_balancer or old in listed else old)
        proof = partial(self._prove, old if is_balancer else None)
        yield Step(f"Test a request through {service.listen}", proof)
        yield _writing(f"Keep a copy as {self._backup}", self._backup, read_file(path), path)
        yield from self._repointing(service.listen, lambda: self._proved.text.encode())
        if is_balancer:
            yield Step(
                f"Stop using {old} as the default, since it is a balancer on this node", self._clear_default
            )

    def _starting(self, listed: list[Address], default: Address | None) -> Iterator[Step]:
        service, settings = self._service, self._record.settings
        if service.pool is None:
            if service.was_running:
                raise Refused(f"lbservice runs, but {service.file} is gone", "put it back, or stop it")
            settings = service.new_settings(self._kubeconfig, listed, default)
            title = f"Write {service.file}, with the servers {', '.join(map(str, listed))}"
            yield _writing(title, service.file, settings.encode())
        if not service.was_running:
            record = msgspec.json.encode(_Record(settings, started=True))
            yield _writing(f"Note in {self._record_file} what --undo may remove", self._record_file, record)
        if not service.is_up:
            yield Step("Check that the unit can start with the settings", self._check_settings)
            start = partial(service.start, self._limit)
            yield Step("Enable and start lbservice", start, service.take_back_start)

    def _ask_for_servers(self) -> list[Address]:
        """Settings that exist must do without, since a dead address is one reason to adopt."""
        if self._service.pool is None:
            return api_servers(self._kubeconfig)
        with suppress(UserError):
            return [] if self._is_adopted else api_servers(self._kubeconfig)
        return list(self._service.pool.servers)

    def _check_node(self, listed: list[Address]) -> None:
        kubeconfig = self._kubeconfig
        if kubeconfig.parsed.proxy_url:
            raise Refused(
                f"{kubeconfig.path} has a proxy-url, so the kubelet would ask that proxy for 127.0.0.1"
            )
        manifest = kubeconfig.path.with_name("manifests") / "kube-apiserver.yaml"
        signs = [f"it has {manifest}"] if manifest.exists() else []
        signs += [f"the API server {server} is on it" for server in listed if _is_this_host(server)]
        if signs:
            self._refuse(
                f"this is a control-plane node ({signs[0]}). Its kubelet is upgraded with its own API "
                "server, and must not reach an older one"
            )

    def _check_settings(self) -> None:
        self._read_settings()
        self._service.check_settings()

    def _prove(self, old_balancer: Address | None) -> None:
        """Certificates seldom cover 127.0.0.1, so this also finds a name that the kubelet can verify."""
        service, old = self._service, self._kubeconfig
        service.wait_for_good_server(self._limit, besides=old_balancer)
        url = f"{'http' if old.parsed.plaintext else 'https'}://{service.listen}{old.parsed.path_prefix}"
        names = dict.fromkeys(filter(None, [old.target.name, *reversed(IN_CLUSTER_NAMES), old.server.host]))
        choices = [old] if self._is_adopted else [old.pointed_at(Target(url, name)) for name in names]
        problems = []
        for _ in attempts(min(self._limit, 10)):
            for choice in choices:
                try:
                    choice.prove()
                except Refused as problem:
                    problems.append(problem)
                else:
                    self._proved = choice
                    return
        raise problems[0]

    def _clear_default(self) -> None:
        """The service took it from the kubeconfig. A default that an operator chose stays."""
        defaults = [(s["address"], s["source"]) for s in self._service.call("GET")["servers"] if s["default"]]
        if defaults == [(str(self._kubeconfig.server), "kubeconfig")]:
            self._service.call("PUT", "/default", {"address": None})

    # Going back

    def undoing(self) -> Iterator[Step]:
        if self._is_adopted:
            yield from self._pointing_back()
        if self._backup.exists():
            yield _writing(f"Remove {self._backup}", self._backup, None, self._kubeconfig.path)
        if self._record.started:
            yield Step("Stop and disable lbservice, unless it has other clients", self._retire)

    def _pointing_back(self) -> Iterator[Step]:
        if not self._backup.exists():
            raise Refused(f"there is no {self._backup}, so nothing says where the kubelet pointed before")
        before = Kubeconfig(self._backup)
        if self._service.is_named_by(before):
            raise Refused(f"{before.server} is now lbservice's own address", "take it out of listen first")
        # The credentials may have been renewed since the copy was made.
        restored = self._kubeconfig.pointed_at(before.target)
        try:
            restored.prove()
        except Refused as error:
            self._refuse(f"{error}. Start it again, or the node would be cut off")
        is_same = before.pointed_at(before.target).text == restored.text
        content = read_file(self._backup) if is_same else restored.text.encode()
        yield from self._repointing(before.server, lambda: content)

    def _retire(self) -> None:
        service, clients = self._service, 0
        # The kubelet's own may take a moment to close.
        for _ in attempts(3) if service.was_running else ():
            if not (clients := service.clients()):
                break
        if clients:
            note(
                f"lbservice keeps running, since it still has {plural(clients, 'connection')}. "
                "Move those clients, and run adopt --undo again."
            )
            return
        systemctl("disable", "--now", *UNITS, limit=self._limit)
        if service.file.exists() and read_text(service.file) == self._record.settings:
            service.file.unlink()
        self._record_file.unlink()
