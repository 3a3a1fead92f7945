"""Whether the systemd unit could start with some settings. It sees and may do less than root's shell."""

import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from lbservice.base.address import Address
from lbservice.base.errors import BadInput, PortInUse, UserError
from lbservice.cli.client import SYSTEM_STATE_DIR
from lbservice.cli.host.sockets import programs_listening
from lbservice.cli.host.units import SERVICE, Unit, held_addresses
from lbservice.config.credentials import SecretReader, load_credentials
from lbservice.config.load import SettingsLoader, overlap
from lbservice.config.settings import Settings
from lbservice.proxy.listener import bind

_HIDDEN_BY = {"ProtectHome": ("/root", "/home", "/run/user"), "PrivateTmp": ("/tmp", "/var/tmp")}
_OFF = ("", "no", "false", "off", "0", "read-only")
_OUR_PROGRAMS = ("lbservice", "twistd", "twist", "systemd", "init")
_CAPABILITIES_V3 = 0x20080522
_MOST_LINKS = 40


def named_files(settings: Settings) -> list[Path]:
    """With those that a kubeconfig names in turn, and those that do not exist yet."""
    reader, admin = SecretReader(), settings.admin
    files = [admin.cert, admin.key, admin.token_file, admin.read_token_file]
    for pool in settings.pools.values():
        check = pool.check
        files += [pool.discovery.path, check.ca, check.cert, check.key, check.token_file]
        with suppress(BadInput):
            load_credentials(pool, reader=reader)
    return list(dict.fromkeys([*reader.stamps, *filter(None, files)]))


def places_of(path: Path) -> Iterator[Path]:
    """Every place that opening it passes through, since a link may lead in or out of a hidden folder."""
    for _ in range(_MOST_LINKS):
        yield from (path, Path(os.path.realpath(path.parent), path.name))
        if not os.path.islink(path):  # noqa: PTH114
            return
        path = Path(os.path.realpath(path.parent)) / path.readlink()


def _hidden_folder(unit: Unit, path: Path) -> Path | None:
    hidden = [*unit.paths("InaccessiblePaths"), *unit.paths("TemporaryFileSystem")]
    hidden += [Path(f) for key, folders in _HIDDEN_BY.items() if unit.last(key) not in _OFF for f in folders]
    shown = [*unit.paths("BindPaths"), *unit.paths("BindReadOnlyPaths")]
    for place in (Path(os.path.normpath(place)) for place in places_of(path)):
        folder = next(filter(place.is_relative_to, hidden), None)
        if folder and not any(map(place.is_relative_to, shown)):
            return folder
    return None


def _denied_without_capabilities(files: list[Path]) -> list[Path]:
    """Asks the kernel, which also knows of ACLs, from a thread that gives its own capabilities up."""

    def attempt() -> Iterator[Path]:
        header = (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0)
        ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)())
        for path in files:
            try:
                os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
            except OSError as error:
                if isinstance(error, PermissionError):
                    yield path

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(list, attempt()).result()


def _file_problems(unit: Unit, files: list[Path]) -> Iterator[UserError]:
    powers = unit.words("CapabilityBoundingSet")
    reads_anything = not powers or any(power.startswith(("CAP_DAC_", "~")) for power in powers)
    is_like_us = (
        os.geteuid() == 0 and unit.last("User") in ("", "root", "0") and not unit.words("SupplementaryGroups")
    )
    denied = _denied_without_capabilities(files) if is_like_us and not reads_anything else []
    for path in files:
        if folder := _hidden_folder(unit, path):
            where = "it" if folder == path else folder
            yield BadInput(
                f"{SERVICE} could not read {path}, since it hides {where}", "copy it to /etc/lbservice"
            )
        elif path in denied:
            yield BadInput(
                f"{SERVICE} could not read {path}, since the unit may not override file permissions",
                "copy it to /etc/lbservice, "
                "or set the modes of the file and its folders so that they give root access",
            )


def _port_problem(address: Address, label: str, freebind: bool = False) -> UserError | None:
    try:
        bind(address, label, freebind).close()
    except PortInUse as error:
        for held, program in programs_listening(address.port):
            if program not in _OUR_PROGRAMS and (overlap(held, address) or held.host == "::"):
                return BadInput(f"{label}: {program} is listening on {held}", error.fix)
    except BadInput as error:
        return error
    return None


def _is_for(unit: Unit, file: Path | None) -> bool:
    """Any file in the unit's own folder is, such as the next version of its settings."""
    own = unit.settings_file
    return bool(file and own and own.parent.resolve() in (file.parent.resolve(), file.resolve().parent))


def state_dir_of(settings: Settings, source: SettingsLoader) -> Path:
    """The unit's default differs from a shell's."""
    if not _is_for(Unit(SERVICE), source.file):
        return settings.state_dir
    return source.load({"STATE_DIRECTORY": str(SYSTEM_STATE_DIR), **os.environ}).state_dir


def unit_problems(settings: Settings, file: Path | None) -> tuple[list[UserError], bool]:
    """Also says whether the file is meant for the unit."""
    unit = Unit(SERVICE)
    if file is None or not unit.is_installed:
        return [], False
    held, is_for_unit = held_addresses(), _is_for(unit, file)
    ports = [(settings.admin.listen, settings.admin.listen_label, False)]
    ports += [(settings.monitor, settings.monitor_label, False)] if settings.monitor else []
    ports += [
        (a, p.label("listen"), p.freebind or a in held) for p in settings.pools.values() for a in p.listen
    ]
    files = [*[file] * is_for_unit, *named_files(settings)]
    return [
        *_file_problems(unit, files),
        *filter(None, (_port_problem(*port) for port in ports)),
    ], is_for_unit


def check_fit(settings: Settings, file: Path | None) -> list[str]:
    """Raises if the file is meant for the unit, and otherwise returns warnings."""
    problems, is_for_unit = unit_problems(settings, file)
    if problems and is_for_unit:
        raise problems[0]
    return list(map(str, problems))
