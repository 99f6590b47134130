import pytest

from uw_d2.utils.file_io import atomic_write


def test_failed_atomic_write_keeps_old_file_and_removes_temporary_file(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    with pytest.raises(OSError, match="disk full"), atomic_write(path) as file:
        file.write(b"partial content")
        raise OSError("disk full")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]
