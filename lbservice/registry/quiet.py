"""Whether a connection has a request in flight, as far as the timing of its bytes can show.

The bytes are encrypted, and HTTP/2 mixes requests, watches, pings and acknowledgements on one connection. So
this is a guess. Where the times allow two readings, it takes the connection to be busy.
"""

# An HTTP/2 client acknowledges data, settings and pings within this time of getting them.
_ACKNOWLEDGES_WITHIN = 0.25
# How long an answer is awaited. An API server gives up on a request after a minute. Bytes that may have been
# only an acknowledgement, which gets no answer, are given as long as a slow admission webhook takes.
_LONGEST_ANSWER = 60.0
_LONGEST_ANSWER_IF_ASKED = 10.0
# A server that still sends this long after its client's last byte is taken to serve a watch.
_WATCH_AFTER = 5.0
# A watch has gaps of this length between its events, and a download has none.
_GAP_BETWEEN_EVENTS = 0.03


def is_quiet(last_from_client: float, last_from_server: float, now: float, pause: float) -> bool:
    """The first two are the times of each side's last bytes, or minus infinity if it has sent none.

    An answer counts as whole once ``pause`` seconds of silence have followed it. The pause also keeps a
    client that writes again as soon as it is answered from ever looking quiet.
    """
    if last_from_server > last_from_client:
        is_watch = now - last_from_client >= _WATCH_AFTER
        return now - last_from_server >= (_GAP_BETWEEN_EVENTS if is_watch else pause)
    may_be_acknowledgement = last_from_client <= last_from_server + _ACKNOWLEDGES_WITHIN
    return now - last_from_client >= (_LONGEST_ANSWER_IF_ASKED if may_be_acknowledgement else _LONGEST_ANSWER)
