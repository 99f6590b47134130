import base64
import errno
import os

import numpy as np
import pytest

from tests.helpers import (
    build_image,
    build_square_shape,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2.annotations.diagnostics import Diagnostics, check_samples
from uw_d2.annotations.duplicates import compute_image_descriptor
from uw_d2.annotations.label_maps import build_class_map
from uw_d2.annotations.reader import inspect_dataset, read_dataset
from uw_d2.errors import UserError
from uw_d2.media.image_io import encode_image

WRITE_ERRNOS = [errno.ENOSPC, errno.EDQUOT, errno.EROFS]


def build_os_error(code):
    return OSError(code, os.strerror(code))


@pytest.mark.parametrize("code", WRITE_ERRNOS)
def test_write_error_is_not_recorded_as_parse_error(code):
    diagnostics = Diagnostics()
    with pytest.raises(OSError, match=os.strerror(code)), diagnostics.catch_parse_errors("a.json"):
        raise build_os_error(code)
    assert not diagnostics.errors


def test_read_error_is_recorded(tmp_path):
    diagnostics, path = Diagnostics(), tmp_path / "missing.json"
    with diagnostics.catch_parse_errors(path):
        path.read_bytes()
    (error,) = diagnostics.errors
    assert error.startswith(f"{path}: cannot be read")


@pytest.mark.parametrize(
    "error", [*map(build_os_error, [*WRITE_ERRNOS, errno.EACCES]), TypeError(), ValueError()]
)
def test_check_samples_propagates_everything_but_user_errors(tmp_path, error):
    samples = read_dataset(
        write_labelme_sample(tmp_path / "a", []), derive_validation=False
    ).samples

    def raise_error(sample):
        raise error

    with pytest.raises(type(error)) as raised:
        check_samples(samples, raise_error, "Checking")
    assert raised.value is error


def test_check_samples_lists_all_unreadable_images_and_masks(tmp_path):
    for name in "abcde":
        save_image(tmp_path / f"images/{name}.png", build_image())
        save_image(tmp_path / f"masks/{name}.png", build_image()[..., 0] % 2)
    write_text(tmp_path / "classes.txt", "water\nfish")
    samples = read_dataset(tmp_path, derive_validation=False).samples
    (tmp_path / "images/a.png").unlink()
    (tmp_path / "masks/b.png").unlink()
    (tmp_path / "masks/c.png").write_bytes((tmp_path / "masks/c.png").read_bytes()[:100])
    save_image(tmp_path / "masks/d.png", np.full((48, 64), 7, np.uint8))

    def decode_sample(sample):
        compute_image_descriptor(sample)
        build_class_map(sample, ["water", "fish"])

    with pytest.raises(UserError, match=r"(?s)images/a.*masks/b.*masks/c.*masks/d") as raised:
        check_samples(samples, decode_sample, "Checking")
    assert "e.png" not in str(raised.value)


def test_failed_cache_write_of_embedded_image_propagates(tmp_path, monkeypatch):
    image_data = base64.b64encode(encode_image(build_image(), ".png")).decode()
    path = write_labelme_sample(tmp_path / "a", [build_square_shape()], imageData=image_data)
    monkeypatch.setenv("UW_D2_CACHE", str(write_text(tmp_path / "regular_file", "")))
    with pytest.raises(NotADirectoryError):
        inspect_dataset(path)


@pytest.mark.parametrize("image_data", ["A", "AAAA", 7])
def test_invalid_embedded_image_is_parse_error(tmp_path, image_data):
    path = write_labelme_sample(tmp_path / "a", [build_square_shape()], imageData=image_data)
    (error,) = inspect_dataset(path)[1].errors
    assert error.startswith(f"{path}: ")
