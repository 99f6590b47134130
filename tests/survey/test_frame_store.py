import os
import signal

from tests.helpers import run_python
from uw_d2.survey import frame_store
from uw_d2.survey.frame_store import Observation, read_frame_store, write_frame_store

# The uncommitted frames exceed SQLite's cache, so they reach the file before the process is killed.
KILLED_WRITER = """
import os, signal, sys
from pathlib import Path
from uw_d2.survey import frame_store
frame_store._COMMIT_INTERVAL_SECONDS = -1
with frame_store.write_frame_store(Path(sys.argv[1])) as store:
    for number in range(13):
        store.add_frame(frame_store.Observation(number, 0, None, (1, 1), 1), [], bytes(10**6))
        if number < 3:
            store.commit_periodically()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def add_frames(store, numbers):
    for number in numbers:
        store.add_frame(Observation(number, 0, None, (1, 1), 1), [], None)
        store.commit_periodically()


def test_killed_writer_resumes_from_its_last_commit(tmp_path):
    path = tmp_path / "key.sqlite"
    assert run_python("-c", KILLED_WRITER, path).returncode == -signal.SIGKILL
    assert any(tmp_path.glob("*-journal")) and not path.exists()
    with write_frame_store(path) as store:
        assert [observation.number for observation in store] == [0, 1, 2]
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_writers_leave_one_intact_store(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_store, "_COMMIT_INTERVAL_SECONDS", -1)
    with write_frame_store(path := tmp_path / "key.sqlite") as first_store:
        add_frames(first_store, range(2))
        with write_frame_store(path) as second_store:
            add_frames(second_store, range(2, 5))
        add_frames(first_store, range(2, 3))
    with read_frame_store(path) as store:
        assert store.is_intact() and [observation.number for observation in store] == [*range(5)]
    assert list(tmp_path.iterdir()) == [path]


def test_store_is_written_and_read_while_file_locks_are_refused(tmp_path):
    """Another process holds every byte of the file, so any lock request would fail."""
    (path := tmp_path / "key.sqlite").touch()
    code = f"""
from pathlib import Path
from uw_d2.survey.frame_store import open_frame_store, read_frame_store
with open_frame_store(Path({str(path)!r})) as store:
    store.set_property("rate", 5)
with read_frame_store(Path({str(path)!r})) as store:
    print(store.get_property("rate"))
"""
    with path.open("rb+") as file:
        os.lockf(file.fileno(), os.F_LOCK, 0)
        process = run_python("-c", code)
    assert process.stdout == "5\n", process.stderr
