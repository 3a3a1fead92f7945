"""Many TLS clients that connect at once, from a process of their own.

The benchmark's servers are threads. A crowd in their process would hold Python's lock for seconds, and so
freeze the sound servers as well as the one that is meant to hang.
"""

import asyncio
import ssl
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing import get_context

_PATIENCE = 30


async def _is_answered(address, trust):
    with suppress(OSError, asyncio.IncompleteReadError):
        async with asyncio.timeout(_PATIENCE):
            reader, writer = await asyncio.open_connection(*address, ssl=trust)
            writer.write(b"GET / HTTP/1.1\r\n\r\n")
            answer = await reader.readuntil(b"\r\n\r\n")
            writer.transport.abort()
            return b" 200 " in answer
    return False


def _count_lost(address, ca, count):
    async def ask_together():
        trust = ssl.create_default_context(cafile=ca)
        return await asyncio.gather(*(_is_answered(address, trust) for _ in range(count)))

    return asyncio.run(ask_together()).count(False)


@contextmanager
def waiting_crowd(address, ca):
    """Gives ``send_in(count)``, which connects ``count`` clients to the address at once.

    ``send_in`` returns the number of clients that did not get a 200 answer in time.
    """
    with ProcessPoolExecutor(1, get_context("spawn")) as process:

        def send_in(count):
            return process.submit(_count_lost, address, ca, count).result()

        # Start the process before the fault begins. Otherwise the balancer could notice the fault while
        # the process starts, and the crowd would never meet the hung server.
        send_in(0)
        yield send_in
