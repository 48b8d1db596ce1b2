import pytest

from ..data.synthetic import write_shanghaitech


@pytest.fixture
def dataset(tmp_path):
    write_shanghaitech(tmp_path / "crowds")
    return tmp_path / "crowds"
