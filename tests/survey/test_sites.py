from pathlib import Path

import pytest
from scipy import stats

from tests.helpers import write_text
from tests.survey.synthetic_transects import read_table, write_transect_video
from uw_d2.errors import UserError
from uw_d2.survey.site_matching import match_sites
from uw_d2.survey.sites import read_sites
from uw_d2.survey.sources import group_sources
from uw_d2.workflows.survey import survey


def match_table(tmp_path, text, names):
    """Return the file names and the row of each deployment, by its name."""
    path = write_text(tmp_path / "s.csv", text)
    sources = group_sources({Path(name): Path("/media/trip", name) for name in names})
    return {
        source.name: ([file.name for file in source.files], row)
        for source, row in zip(*match_sites(sources, read_sites(path), path), strict=True)
    }


def test_densities_and_site_means_use_sites_table(model_calls, tmp_path):
    counts = [
        write_transect_video(tmp_path / f"in/t{seed}.mp4", seed, jitter=10)["echinus"]
        for seed in range(3)
    ]
    sites = write_text(tmp_path / "sites.csv", "video,site,area_m2\nt0,Bay,2\nt1,Bay,4\nt2,Bay,5\n")
    survey("urpc", [tmp_path / "in"], tmp_path / "out", sites=sites)
    densities = [count / area for count, area in zip(counts, (2, 4, 5), strict=True)]
    means = {
        (row["class"], row["measure"]): row for row in read_table(tmp_path / "out/site_means.csv")
    }
    row = means["echinus", "density_per_m2"]
    low, high = stats.ttest_1samp(densities, 0).confidence_interval()
    actual = [float(row[key]) for key in ("mean", "ci95_low", "ci95_high")]
    assert actual == pytest.approx([sum(densities) / 3, max(low, 0), high], rel=1e-4)


@pytest.mark.parametrize(
    "text",
    [
        "video,site,area_m2\nday 1/A.mp4,Île,12.5",
        "\ufeffVideo;Site;Area (m²)\r\na.MP4;Île;12,5\r\n;;\r\n",
        "Survey 2027\n\nnotes\tsite\tfile\tarea\nx\tÎle\tD:\\dives\\day 1\\A.mp4\t12.5 m2\n",
        '"","video","site","area_m2"\n"1","A", "Île",1.25e1\n"2","other","X",NA\n',
    ],
)
def test_read_sites_accepts_common_csv_dialects(tmp_path, text):
    _, row = match_table(tmp_path, text, ["day 1/A.mp4"])["day 1/A.mp4"]
    assert (row.site, row.area) == ("Île", 12.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,site\nb.mp4,X", "a.mp4 has no row"),
        ("video,site\na,X\na,Y", "several rows"),
        ("video;site;area\na;X;1,250", "thousands or decimals"),
        ("video;site;area\na;X;1.200", "line 2: .* thousands or decimals. Write 1200 or 1.2000"),
        ("video\tsite\tarea\na\tX\t1.200 m2", "thousands or decimals"),
        ('video,site,area\na,X,1.200\nb,X,"2,5"', "thousands or decimals"),
        ("video;site;end\na;X;3.600", "thousands or decimals"),
        ("video,site,start,end\na,X,5:00,60", "not after the start"),
        ("video,site,start,end\na,X,0,60\na,X,50,90", "times overlap"),
        ("video,site,recording_time\na,X,01/02/2027 10:00", "year first"),
        ("video,site,area_cm2\na,X,5", "square meters"),
        ("video,site,area\na,X,12,5", "more cells"),
        ("video,site,area\na,X,0", "not an area"),
        ("a,X,5", "no header"),
    ],
)
def test_read_sites_rejects_invalid_or_ambiguous_table(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        match_table(tmp_path, text, ["a.mp4"])


@pytest.mark.parametrize("area", ["1,250.5", "1.250,5", "1\xa0250,5", "1'250.5"])
def test_read_sites_normalizes_thousands_separators_and_site_names(tmp_path, area):
    text = f"video;site;area\na;North Bay;{area}\nb;north\xa0bay ;1250.5"
    matches = match_table(tmp_path, text, ["a.mp4", "b.mp4"])
    assert {(row.site, row.area) for _, row in matches.values()} == {("North Bay", 1250.5)}


def test_three_decimals_are_unambiguous_in_comma_separated_file(tmp_path):
    assert match_table(tmp_path, "video,site,area\na,X,1.200", ["a.mp4"])["a.mp4"][1].area == 1.2


def test_rows_define_deployments(tmp_path):
    text = (
        "video,site,start,end\nnorth/,North,,\nnorth/b,Own,,\nD:\\trip\\bruv,Bruv,5:00,65:00\n"
        "GX020007,Gopro,,\nlong,First,,60\nlong,Second,60,\n1.jpg,Q1,,\n2.jpg,Q2,,\n"
    )
    names = ["north/a.mp4", "north/b.mp4", "north/deep/c.mp4", "bruv/0.MTS", "bruv/1.MTS"]
    names += ["GX010007.MP4", "GX020007.MP4", "long.mp4", "q/1.jpg", "q/2.jpg"]
    actual = {
        name: (files, row.site, row.start, row.end)
        for name, (files, row) in match_table(tmp_path, text, names).items()
    }
    assert actual == {
        "north/a.mp4": (["a.mp4"], "North", None, None),
        "north/b.mp4": (["b.mp4"], "Own", None, None),
        "north/deep/c.mp4": (["c.mp4"], "North", None, None),
        "bruv": (["0.MTS", "1.MTS"], "Bruv", 300, 3900),
        "GX010007.MP4": (["GX010007.MP4", "GX020007.MP4"], "Gopro", None, None),
        "long.mp4 from 0 s": (["long.mp4"], "First", None, 60),
        "long.mp4 from 60 s": (["long.mp4"], "Second", 60, None),
        "q/1.jpg": (["1.jpg"], "Q1", None, None),
        "q/2.jpg": (["2.jpg"], "Q2", None, None),
    }


@pytest.mark.parametrize(
    ("text", "names", "message"),
    [
        ("video,site\na,X", ["1/a.mp4", "2/a.mp4"], "match the same row"),
        ("video,site,area\nGX010001,X,5\nGX020001,X,5", ["GX010001.MP4", "GX020001.MP4"], "total"),
    ],
)
def test_ambiguous_match_is_rejected(tmp_path, text, names, message):
    with pytest.raises(UserError, match=message):
        match_table(tmp_path, text, names)


def test_further_columns_reach_tables_and_group_means(model_calls, tmp_path, uw_d2):
    for seed in range(3):
        write_transect_video(tmp_path / f"in/t{seed}.mp4", seed, 2, background_width=700)
    text = "video;site;Treatment;latitude;longitude;camera\n"
    text += "t0;A;closed;-16,5;145,25;=c1\nt1;A;open;-16,5;145,25;c2\nt2;B;Closed;-17;146;c3\n"
    arguments = "urpc", tmp_path / "in", "-o", tmp_path / "out"
    arguments += "--sites", write_text(tmp_path / "sites.csv", text)
    assert "site, Treatment, latitude" in uw_d2("survey", *arguments, "--group-by", "depth")[0]
    assert not uw_d2("survey", *arguments, "--group-by", "treatment")[0]
    for name in ("summary", "frames", "detections", "individuals", "max_n_over_time"):
        row = read_table(tmp_path / f"out/{name}.csv")[0]
        actual = [row[key] for key in ("site", "Treatment", "latitude", "site_camera")]
        assert actual == ["A", "closed", "-16.5", "'=c1"]
    site_row = read_table(tmp_path / "out/site_means.csv")[0]
    assert (site_row["latitude"], site_row["Treatment"]) == ("-16.5", "")
    max_n = [int(row["max_n"]) for row in read_table(tmp_path / "out/summary.csv")[::3]]
    assert {
        row["Treatment"]: float(row["mean"])
        for row in read_table(tmp_path / "out/group_means.csv")
        if (row["class"], row["measure"]) == ("echinus", "max_n")
    } == {"closed": (max_n[0] + max_n[2]) / 2, "open": max_n[1]}


def test_row_of_same_named_video_in_other_directory_is_not_applied(tmp_path):
    with pytest.raises(UserError, match=r"a\.mp4 has no row"):
        match_table(tmp_path, "video,site\nday1/a.mp4,Bay\n", ["a.mp4"])
    matches = match_table(tmp_path, "video,site\nday1/a.mp4,Bay\nx/trip/a.mp4,Reef\n", ["a.mp4"])
    assert matches["a.mp4"][1].site == "Reef"
