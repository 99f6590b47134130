from contextlib import contextmanager

import pytest


@pytest.fixture
def limit_file_size():
    """A context manager in which writing past ``max_bytes`` fails, as it does on a full disk."""
    resource = pytest.importorskip("resource")

    @contextmanager
    def apply_limit(max_bytes):
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))

    return apply_limit
