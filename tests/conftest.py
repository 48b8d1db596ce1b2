import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shanghaitech():
    """The folder that holds part_A and part_B."""
    if not os.environ.get("CROWDOPS_DATA"):
        pytest.skip("CROWDOPS_DATA is not set")
    return Path(os.environ["CROWDOPS_DATA"])
