"""The comparison allows for what differs between runs, and for nothing else."""

import pytest

from tests.guides.transcripts import not_printed

PRINTED = "2026-03-01T09:14:02.117Z Closing 1 connection to 192.0.2.11:6443 in 2 min 3 s, with 1 of 3 done\n"


@pytest.mark.parametrize(
    "shown",
    [
        "2027-01-01T00:00:00.000Z Closing 12 connections to 192.0.2.11:6443 in 0.5 s, with 1 of 3 done",
        "...\nClosing 2 connections to ...\n",
    ],
)
def test_times_and_counts_of_connections_may_differ_and_parts_may_be_left_out(shown):
    assert not_printed(shown, PRINTED) == []


@pytest.mark.parametrize(
    "shown",
    [
        PRINTED.replace("Closing", "Moving"),
        PRINTED.replace("2.11:", "2.12:"),
        PRINTED.replace("1 of 3", "2 of 3"),
        PRINTED.replace(", with 1 of 3 done", ""),
        "Moving ...",
    ],
)
def test_any_other_difference_is_noticed(shown):
    assert not_printed(shown, PRINTED) == [shown.strip()]
