from pathlib import Path, PureWindowsPath

import pytest

from uw_d2.utils.paths import find_files, strip_common_directory


def test_find_files_skips_hidden_entries_and_symlink_cycles(tmp_path):
    for name in ("a/1.JPG", "a/._1.JPG", "__MACOSX/a/1.jpg", ".git/2.jpg", "a/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_files(tmp_path, [".jpg"]) == [tmp_path / "a" / "1.JPG"]


@pytest.mark.parametrize(
    "expected_names",
    [
        {r"C:\dives\one\a.jpg": "one/a.jpg", r"c:\Dives\two\a.jpg": "two/a.jpg"},
        {r"C:\dive\a.jpg": "C/dive/a.jpg", r"D:\dive\a.jpg": "D/dive/a.jpg"},
        {r"C:\a.jpg": "C/a.jpg", r"\\nas\video\a.jpg": "nas_video/a.jpg"},
    ],
)
def test_windows_paths_get_relative_names_across_drives(expected_names):
    paths = list(map(PureWindowsPath, expected_names))
    names = strip_common_directory(paths, [path.parent for path in paths])
    assert names == list(map(Path, expected_names.values()))
