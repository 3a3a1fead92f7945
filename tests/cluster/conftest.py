import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(tmp_path, network, cleanup):
    return Cluster(tmp_path, network, cleanup)
