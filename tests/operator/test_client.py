"""The operator's client, when the API server is busy or gone."""

import pytest

from lbservice.operator import client as client_module
from lbservice.operator.client import ApiClient, ApiRefused, ApiUnreachable
from lbservice.operator.kubeconfig import choose_context
from tests.support.kubeconfigs import write_kubeconfig


@pytest.fixture
def client_of(pki, tmp_path):
    def make(server, **cluster):
        path = write_kubeconfig(tmp_path / "kubeconfig", server, pki.ca, token="secret", **cluster)
        return ApiClient(choose_context(str(path), None, {}))

    return make


def busy(status, header, times):
    left = iter(range(times))

    def answer(request):
        is_busy = next(left, None) is not None
        request.send_response(status if is_busy else 200)
        request.send_header("Retry-After", header)
        request.send_header("Content-Length", "2")
        request.end_headers()
        request.wfile.write(b"{}")

    return answer


@pytest.mark.parametrize(("status", "header", "pause"), [(429, "32", 32), (503, "2", 2), (429, "soon", 1)])
def test_it_waits_as_asked_ten_times_as_kubectl_does(
    make_server, client_of, monkeypatch, status, header, pause
):
    server, pauses = make_server(), []
    monkeypatch.setattr(client_module, "sleep", pauses.append)
    server.routes |= {"/passes": busy(status, header, 10), "/lasts": busy(status, header, 11)}
    assert client_of(server).get("/passes", dict) == {} and pauses == [pause] * 10
    with pytest.raises(ApiRefused, match=str(status)):
        client_of(server).get("/lasts", dict)


def test_it_goes_round_a_dead_server_but_only_to_one_that_proves_to_be_an_api_server(
    make_server, client_of, pki
):
    dead, kubelet = make_server("dead"), make_server("kubelet", pki.serving(pki.issue("127.0.0.1", "worker")))
    starting, other = (
        make_server(name, pki.serving(pki.issue("kubernetes"))) for name in ("starting", "other")
    )
    starting.routes["/api"], other.routes["/api"] = (403, "{}"), (200, "7")
    client = client_of(dead, tls_server_name="localhost")
    dead.stop()
    client.detours = [str(kubelet)]
    with pytest.raises(ApiUnreachable, match=f"{dead}: connection refused$"):
        client.get("/api", int)
    client.detours = [str(kubelet), str(starting), str(other)]
    assert [client.get("/api", int) for _ in range(2)] == [7, 7]
    assert not kubelet.requests and len(starting.requests) == 1


def test_a_failed_handshake_is_told_in_plain_words(make_server, client_of):
    with pytest.raises(ApiUnreachable, match=": its certificate is not for elsewhere, but for "):
        client_of(make_server(), tls_server_name="elsewhere").get("/api", dict)
    with pytest.raises(ApiUnreachable, match=r": TLS failed: [a-z ]+$"):
        client_of(make_server(tls=False)).get("/api", dict)
