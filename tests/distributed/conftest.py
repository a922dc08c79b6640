import pytest

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="package")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory.mktemp("ranks"))
    yield pair
    pair.stop()
