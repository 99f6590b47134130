import shutil

import numpy as np
import pytest
from detectron2.data import DatasetCatalog

from tests.helpers import build_square_shape, save_image, write_labelme_sample
from tests.review.conftest import run_survey
from tests.survey.synthetic_transects import write_transect_video
from tests.workflows.test_train import FROM_SCRATCH, write_dataset
from uw_d2.annotations.reader import read_dataset
from uw_d2.data.cache import PreprocessedImageCache
from uw_d2.data.catalog import register_split
from uw_d2.data.dataset_mapper import UnderwaterMapper
from uw_d2.errors import UserError
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.verification.decisions import Animal, Decision, FrameVerdict
from uw_d2.survey.verification.labelme_export import export_checked_frames
from uw_d2.survey.verification.verifier import verify_deployment
from uw_d2.workflows.verified_frames import find_survey_directory, read_verified_frames


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """A survey of a pan. In its first frame, a person added a box and a point."""
    directory = tmp_path_factory.mktemp("verified")
    write_transect_video(directory / "test_dive.mp4", frame_count=30, background_width=1600)
    run_survey(directory / "test_dive.mp4", directory / "survey")
    survey = open_survey(directory / "survey")
    (deployment,) = survey.deployments
    verification = verify_deployment(deployment, [])
    added = Animal("crab", (10, 10, 40, 40)), Animal("crab", (200, 150, 200, 150))
    animals = [*verification.get_frame(0).animals, *added]
    anchor = verification.table.get_frame_anchor(0)
    decision = Decision(frame=FrameVerdict(*anchor, animals, is_complete=True))
    export_checked_frames(
        survey.directory, [(deployment, verify_deployment(deployment, [decision]))]
    )
    return survey


def read_held_out(directory, name="a", image=None):
    size = (48, 64) if image is None else image.shape[:2]
    write_labelme_sample(directory / name, [build_square_shape()], size=size)
    if image is not None:
        save_image(directory / f"{name}.png", image)
    return read_dataset(directory, derive_validation=False).samples


def test_verified_frames_only_train(survey, tmp_path, uw_d2):
    data = write_dataset(tmp_path / "data", {"train/a": "fish", "val/b": "fish"})
    command = "train", data, "-o", tmp_path / "run", "--also", survey.directory
    assert not uw_d2(*command, *FROM_SCRATCH)[0]
    assert "Training on 2 images of fish, crab" in (tmp_path / "run/log.txt").read_text()
    assert len(DatasetCatalog.get("data_val")) == 1


def test_unchecked_review_directory_is_not_taken_for_the_survey(survey):
    for name in ("", "verified", "verified/labelme"):
        assert find_survey_directory(survey.directory / name) == survey.directory
    assert find_survey_directory(survey.directory / "review") is None


def test_video_is_excluded_if_a_distant_frame_is_held_out(survey, tmp_path):
    *_, last_frame = survey.deployments[0].iterate_frames(0, np.inf)
    held_out = read_held_out(tmp_path, image=last_frame.load_image())
    with pytest.raises(UserError, match="footage that val or test also shows"):
        read_verified_frames(survey.directory, held_out)


def test_video_is_excluded_if_a_held_out_image_is_named_after_it(survey, tmp_path):
    with pytest.raises(UserError, match="footage that val or test also shows"):
        read_verified_frames(survey.directory, read_held_out(tmp_path / "1", "test_dive_0042"))
    held_out = read_held_out(tmp_path / "2", "test_dive2_0042")
    assert len(read_verified_frames(survey.directory, held_out).samples) == 1


def test_survey_without_verified_frames_is_refused(survey, tmp_path):
    copy = shutil.copytree(survey.directory, tmp_path / "survey")
    shutil.rmtree(copy / "verified")
    with pytest.raises(UserError, match=r"no verified frames.*uw-d2 review"):
        read_verified_frames(copy, read_held_out(tmp_path / "val"))


def test_point_is_erased_instead_of_trained_as_background(survey, tmp_path, tiny_cfg):
    dataset = read_verified_frames(survey.directory, read_held_out(tmp_path / "val"))
    (record,) = DatasetCatalog.get(register_split("verified_train", dataset, "train"))
    tiny_cfg.merge_from_list(["INPUT.MIN_SIZE_TEST", 0])
    cache = PreprocessedImageCache.from_config(tiny_cfg, False)
    mapper = UnderwaterMapper(True, image_cache=cache, augmentations=[], image_format="RGB")
    model_input, original = mapper(record), cache.load(dataset.samples[0].image)
    image = model_input["image"].permute(1, 2, 0).numpy()
    assert (image[147:153, 210:215] == original.mean((0, 1)).astype(int)).all()
    # A labeled animal overlaps the point's surroundings.
    assert (image[134:166, 176:208] == original[134:166, 176:208]).all()
    assert [10, 10, 40, 40] in model_input["instances"].gt_boxes.tensor.tolist()
