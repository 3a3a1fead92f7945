"""The tutorial, typed into the demo. A network of its own leaves the demo its usual ports."""

import re

from tests.guides.transcripts import Guide
from tests.support.demo import start_demo
from tests.support.waiting import wait_for

LOGIN_LINK = re.compile(r"(?m)^http://\S+/login\?code=.*\n")
CONNECTIONS = re.compile(r"(?m)^  127\S+ .*?  (\d+)  ")
LASTING_CLIENTS = 8


def test_the_tutorial(network, tmp_path, cleanup):
    guide = Guide("tutorial.md")
    demo, output = start_demo(tmp_path, cleanup, SUDO_USER="admin")

    def answer_to(line, until=""):
        """The demo takes one line at a time, so the link that ``login`` prints marks the command's end."""
        start = len(output.read_text())
        demo.stdin.write(f"{line}\nlogin\n")

        def has_ended():
            printed = output.read_text()[start:]
            return LOGIN_LINK.search(printed) and re.search(until, printed)

        wait_for(has_ended, f"the answer to {line}", 90, output.read_text)
        return LOGIN_LINK.sub("", output.read_text()[start:])

    def follow(beginning, until=""):
        guide.shows(answer_to(guide.command(beginning), until))

    def put_clients_on_the_first_server():
        def have_moved():
            first, *others = map(int, CONNECTIONS.findall(answer_to("status")))
            return first >= LASTING_CLIENTS and not any(others)

        answer_to("failback 1")
        wait_for(have_moved, timeout=60)

    wait_for(lambda: "Start with" in output.read_text(), "the demo to start", 90, output.read_text)
    put_clients_on_the_first_server()
    follow("status")
    follow("drain 1")
    follow("drain 1", until="Closing .* for drain")
    follow("undrain 1")
    put_clients_on_the_first_server()
    follow("hang 1", until="Closing .* for failure")
    follow("revive 1", until="RECOVERING->")
    follow("incidents")
    assert "No closing quotation" in answer_to("drain 'a typing error")
    guide.ends()
