import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from uw_d2.annotations.formats.coco import build_coco_ground_truth
from uw_d2.checkpoint.metadata import Thresholds
from uw_d2.evaluation.count_metrics import compute_count_metrics
from uw_d2.evaluation.matching import ImageMatches
from uw_d2.evaluation.threshold_calibration import calibrate_thresholds
from uw_d2.structures.dataset import IGNORE_LABEL, Instance, Sample
from uw_d2.structures.masks import build_rectangle_polygon, convert_to_rle

CLASSES, SIZE = ["crab", "eel"], (20, 400)


@pytest.fixture(scope="module")
def build_matches(tmp_path_factory):
    """Match ground truth (label, x) and detections (label, x, score): 10-pixel squares."""
    directory = tmp_path_factory.mktemp("scenes")

    def build(ground_truth, predicted, name="a", has_masks=True):
        image = directory / name
        image.write_text(name)
        objects = [
            Instance(
                k,
                (x, 0, x + 10, 10),
                100,
                build_polygon(x) if has_masks else None,
                k == IGNORE_LABEL,
            )
            for k, x in ground_truth
        ]
        return ImageMatches.from_results(
            Sample(image, SIZE, tuple(objects), image), build_results(predicted), CLASSES
        )

    return build


def build_polygon(x):
    return [build_rectangle_polygon(x, 0, x + 10, 10)]


def build_results(predicted):
    return [
        {"image_id": 1, "category_id": CLASSES.index(label), "score": score}
        | {"bbox": [x, 0, 10, 10], "segmentation": convert_to_rle(build_polygon(x), SIZE)}
        for label, x, score in predicted
    ]


@pytest.mark.parametrize("has_masks", [True, False])
def test_count_metrics_match_a_worked_example(build_matches, has_masks):
    ground_truth = [("crab", 0), ("crab", 20), ("crab", 40), ("eel", 60), (IGNORE_LABEL, 100)]
    predicted = [("crab", 1, 0.9), ("crab", 2, 0.8), ("eel", 20, 0.7), ("crab", 40, 0.2)]
    predicted += [("eel", 60, 0.6), ("eel", 100, 0.9)]
    images = [
        build_matches(ground_truth, predicted, has_masks=has_masks),
        build_matches([], [], "empty"),
    ]
    report = compute_count_metrics(images, Thresholds.from_value(CLASSES))
    assert report["confusion"] == [[1, 1, 1], [0, 1, 0], [1, 0, 0]]
    crab = report["classes"]["crab"]
    for name in ("precision", "recall", "count_error"):
        low, high = crab.pop(f"{name}_interval")
        assert low < crab[name] < high
    assert crab == pytest.approx(
        {"threshold": 0.5, "true": 3, "found": 2, "precision": 50, "recall": 100 / 3}
        | {"count_error": -100 / 3, "error_per_image": 0.5}
    )
    (worst,) = report["worst_images"]
    assert worst == {"image": str(images[0].sample.image), "missed": 1, "false": 1, "confused": 1}


@given(st.integers(0, 9999))
def test_true_positives_equal_pycocotools(build_matches, seed):
    random = np.random.default_rng(seed)
    ground_truth = [
        (CLASSES[random.integers(2)], int(x)) for x in random.choice(60, 8, replace=False)
    ]
    predicted = [
        (CLASSES[random.integers(2)], int(x), random.random()) for x in random.choice(60, 12)
    ]
    actual = build_matches(ground_truth, predicted)
    labels = COCO()
    # Of two equally good objects, COCO takes the last and we take the first.
    sample = Sample(actual.sample.image, SIZE, actual.sample.instances[::-1], actual.sample.image)
    labels.dataset = build_coco_ground_truth({1: sample}, CLASSES)
    labels.createIndex()
    numbered = [
        entry | {"category_id": entry["category_id"] + 1} for entry in build_results(predicted)
    ]
    evaluation = COCOeval(labels, labels.loadRes(numbered), "segm")
    evaluation.evaluate()
    hits = [np.count_nonzero(e["dtMatches"][0]) if e else 0 for e in evaluation.evalImgs[::4]]
    assert (
        np.diag(compute_count_metrics([actual], Thresholds.from_value(CLASSES, 0))["confusion"])[
            :2
        ].tolist()
        == hits
    )


def test_thresholds_balance_counts_and_rare_class_takes_the_pooled_one(build_matches):
    ground_truth = [("crab", 20 * n) for n in range(12)] + [("eel", 300)]
    predicted = [("crab", 20 * n, 0.9 - n / 20) for n in range(15)] + [("eel", 300, 0.1)]
    thresholds = calibrate_thresholds([build_matches(ground_truth, predicted)], CLASSES)
    assert thresholds.by_class == pytest.approx({"crab": 0.325, "eel": 0.275})


def test_no_image_is_evaluated_at_a_threshold_calibrated_on_it(build_matches):
    ground_truth = [("crab", 20 * n) for n in range(10)]
    confident, uncertain = (
        build_matches(ground_truth, [(*entry, score) for entry in ground_truth], name)
        for name, score in (("sure", 0.9), ("unsure", 0.3))
    )
    thresholds = calibrate_thresholds([confident, uncertain], CLASSES)
    assert (
        compute_count_metrics([confident, uncertain], thresholds)["classes"]["crab"]["recall"] == 50
    )
    new = build_matches(ground_truth, [(*entry, 0.3) for entry in ground_truth], "new")
    assert compute_count_metrics([new], thresholds)["classes"]["crab"]["recall"] == 100
