"""Templates and static files: loading them once, and rendering without holding up the reactor."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lbservice.base.clock import Reactor, sleep
from lbservice.base.memory import release_freed_memory
from lbservice.base.text import exact_span, plural, printable, rfc3339, span
from lbservice.base.totals import percent
from lbservice.base.workers import Workers

if TYPE_CHECKING:
    import jinja2

_TYPES = {".css": "text/css; charset=utf-8", ".js": "text/javascript; charset=utf-8", ".svg": "image/svg+xml"}
_LONGEST_TURN = 0.004


def _files_in(name: str) -> list[Path]:
    """A wheel has the folder inside the package; a checkout has it beside the package."""
    package = Path(__file__).resolve().parent.parent
    folder = package / name if (package / name).is_dir() else package.parent / name
    return [path for path in folder.iterdir() if path.is_file()]


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def _length_of_time(seconds: float) -> str:
    """In its two largest units: 4 min 10 s, 2 h 55 min, 3 d 4 h."""
    return exact_span(seconds - seconds % (3600 if seconds >= 86400 else 60) if seconds >= 3600 else seconds)


class Renderer:
    """Making one reads the disk, so do that off the reactor.

    On most nodes nobody ever opens a page. So Jinja, which takes 3 MiB with the compiled templates, is
    loaded for the first one.
    """

    def __init__(self, fleet: bool = False) -> None:
        self.static = {
            p.name: (_TYPES[p.suffix], p.read_bytes()) for p in _files_in("static") if p.suffix in _TYPES
        }
        self._sources = {
            p.name: p.read_text(encoding="utf-8")
            for p in _files_in("templates")
            if p.suffix == ".html" and (fleet or not p.name.startswith("fleet"))
        }
        self._compiler: Workers | None = None
        self._environment: jinja2.Environment | None = None

    def compile(self) -> "jinja2.Environment":
        """Blocks the first time."""
        if self._environment:
            return self._environment
        import jinja2

        environment = jinja2.Environment(
            loader=jinja2.DictLoader(self._sources),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        environment.globals.update(plural=plural)
        environment.filters.update(
            span=span,
            percent=percent,
            exact_span=exact_span,
            length_of_time=_length_of_time,
            age=lambda seconds: _length_of_time(int(seconds)),
            size=_size,
            printable=lambda text: printable(text, 1000),
            rfc3339=rfc3339,
            utc=lambda when: datetime.fromtimestamp(when, UTC).strftime("%Y-%m-%d %H:%M:%S"),
            sentence=lambda text: text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else "."),
        )
        for name in self._sources:
            environment.get_template(name)
        release_freed_memory()
        self._environment = environment
        return environment

    async def render(self, reactor: Reactor, name: str, context: Mapping[str, Any]) -> bytes:
        """Other work runs between the parts, so a template must loop over copies."""
        self._compiler = self._compiler or Workers(reactor, "templates", 1)
        environment = self._environment or await self._compiler.run(self.compile)
        parts, turn_began = [], time.monotonic()
        for part in environment.get_template(name).generate(context):
            parts.append(part)
            if time.monotonic() - turn_began > _LONGEST_TURN:
                await sleep(reactor, 0)
                turn_began = time.monotonic()
        return "".join(parts).encode(errors="replace")
