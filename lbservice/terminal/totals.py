"""Prints totals, a node's or a fleet's."""

from msgspec.structs import astuple

from lbservice.base.text import exact_span
from lbservice.base.totals import ENDING_WORDS, Endings, Totals, percent
from lbservice.terminal.output import say, table


def _counts(endings: Endings) -> list[str]:
    return [f"{count:,}" for count in astuple(endings)]


def print_totals(totals: Totals) -> None:
    say(totals.summary)
    say("")
    rows = [["SERVER", "OUTAGES", "PLANNED", "DOWN", "AVAILABLE", *map(str.upper, ENDING_WORDS)]]
    for row in totals.servers:
        outages = [f"{row.outages:,}", f"{row.planned:,}", exact_span(row.down), percent(row.availability)]
        start = [row.server, *outages] if row.server else ["no particular server", "-", "-", "-", "-"]
        rows.append([*start, *_counts(row.endings)])
    outages = [f"{totals.outages:,}", f"{totals.planned:,}", "-", percent(totals.availability)]
    table([*rows, ["in all", *outages, *_counts(totals.endings)]])
