import pytest


@pytest.fixture
def pair(make_server):
    return make_server("a"), make_server("b")


@pytest.fixture
def service(balance, pair):
    return balance(*pair)
