import pytest

from tests.guides.stage import Stage


@pytest.fixture
def stage(tmp_path, network, make_server, pki, cleanup):
    return Stage(tmp_path, network, make_server, pki, cleanup)
