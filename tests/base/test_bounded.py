from lbservice.base.bounded import put_newest


def test_the_entry_that_was_put_longest_ago_is_dropped():
    entries = {}
    for value, key in enumerate("abac"):
        put_newest(entries, key, value, most=2)
    assert entries == {"a": 2, "c": 3}
