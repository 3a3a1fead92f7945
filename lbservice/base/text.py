"""Words for people: durations, counts, times, and foreign text made safe to show."""

from datetime import UTC, datetime


def printable(text: str, limit: int = 300) -> str:
    """Escape whatever could forge a log line or steer a terminal, and bound the length."""
    if len(text) > limit:
        text = text[: limit - 3] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def quoted(value: object) -> str:
    """A user's value, as an error message repeats it."""
    return f'"{printable(str(value), 120)}"'


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def span(seconds: float) -> str:
    """A rounded length of time: 250 ms, 1.5 s, 4 min, 3 h, 2 d."""
    if 0 < seconds < 1:
        return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"
    if seconds < 10:
        return f"{round(max(seconds, 0), 1):g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    if seconds < 2 * 3600:
        return f"{seconds // 60:.0f} min"
    if seconds < 2 * 86400:
        return f"{seconds // 3600:.0f} h"
    if seconds < 2 * 365 * 86400:
        return f"{seconds // 86400:.0f} d"
    return f"{seconds // (365.25 * 86400):.0f} years"


def rfc3339(wall_time: float) -> str:
    return datetime.fromtimestamp(wall_time, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def describe_os_error(error: OSError) -> str:
    message = error.strerror or str(error) or type(error).__name__
    return message[:1].lower() + message[1:]
