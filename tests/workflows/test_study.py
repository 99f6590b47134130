import csv

import numpy as np
import pytest
from scipy import stats

from reproduction import published_results
from tests.helpers import ROOT, SMALL_IMAGES, run_python
from uw_d2 import get_config
from uw_d2.config.loading import flatten_config
from uw_d2.workflows.study.report import PooledDeviation, ReportRow, StudyReport


@pytest.mark.parametrize("seed", range(8))
def test_comparison_agrees_with_two_sample_t_test(seed):
    groups = np.random.default_rng(seed).normal([[30], [32]], 1, (2, 3))
    rows = [ReportRow("", [{"AP": value} for value in group]) for group in groups]
    report = StudyReport("", {"AP": "AP"}, rows, PooledDeviation.from_groups(groups))
    comparison = report.format_comparison(rows[1])
    assert ("within noise" in comparison) == (stats.ttest_ind(*groups).pvalue > 0.05)


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(
    ("study", "expected_keys"),
    [
        ("p1-table7", {"INPUT.ENHANCER"}),
        ("p2-uie", {"INPUT.ENHANCER"}),
        ("p1-table6", {"INPUT.RANDOM_FLIP", "INPUT.ROTATION.PROBABILITY"}),
        (
            "p1-table8",
            {"MODEL.BACKBONE.NAME", "MODEL.RPN.IN_FEATURES", "MODEL.ANCHOR_GENERATOR.SIZES"},
        ),
    ],
)
def test_rows_differ_only_in_expected_config_keys(study, expected_keys, light):
    def build_flat_config(row):
        name, *overrides = published_results.CONFIGS[row.config][light]
        return flatten_config(get_config(name, [*overrides, *row.settings]))

    baseline, *variants = map(build_flat_config, published_results.TRAINING_STUDIES[study][1:])
    for variant in variants:
        assert {key for key in baseline if baseline[key] != variant[key]} == expected_keys


def test_enhancer_study_reports_every_seed_and_skips_finished_runs(seabed, tmp_path, uw_d2):
    command = ["study", seabed, "-o", tmp_path / "out", "--method", "clear", "--steps", 1]
    status, stdout = uw_d2(*command, "--seeds", 2, *SMALL_IMAGES)
    assert not status and "clear" in stdout
    rows = csv.reader((tmp_path / "out/enhancers.csv").read_text().splitlines())
    runs = [(row[0], row[2]) for row in rows if row[1] == "segm/AP"]
    assert runs == [("none", "1"), ("none", "2"), ("clear", "1"), ("clear", "2")]
    assert len(list(tmp_path.glob("out/runs/*/seed-*/scores.json"))) == 4
    assert not list(tmp_path.rglob("*.pth"))
    mtimes = {file: file.stat().st_mtime_ns for file in tmp_path.glob("out/runs/*/*/*")}
    assert uw_d2(*command, "--seeds", 2, *SMALL_IMAGES) == (status, stdout)
    assert mtimes == {file: file.stat().st_mtime_ns for file in mtimes}


def test_reproduce_script_reports_published_metrics(seabed, tmp_path):
    process = run_python(
        ROOT / "tools/reproduce.py", "p1-table2", "--objects", seabed, "-o", tmp_path / "out"
    )
    assert process.returncode == 0, process.stderr
    assert "[7.58]" in process.stdout
    assert (tmp_path / "out/p1-table2.png").exists()
