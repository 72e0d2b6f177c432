import pytest

from tests.ray_cluster import Orders, RayCluster


@pytest.fixture
def orders(tmp_path):
    return Orders(tmp_path / "orders")


@pytest.fixture
def cluster(orders):
    """A head without devices. Tests add the nodes that they need."""
    with RayCluster(environment=orders.environment) as started:
        yield started
