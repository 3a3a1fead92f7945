import pytest

from tests.support.pod_scene import Scene


@pytest.fixture
def scene(network, make_server, pki, tmp_path, cleanup):
    return Scene(make_server, pki, tmp_path, cleanup)


@pytest.fixture
def node(scene):
    return scene.node()
