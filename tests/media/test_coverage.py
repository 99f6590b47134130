"""Damaged, interrupted and truncated videos."""

import json
from dataclasses import asdict

import numpy as np
import pytest

from tests.media.synthetic_clips import decode_all_frames, overwrite_packet, remux_clip, write_clip
from uw_d2.errors import UserError
from uw_d2.media.coverage import Coverage, MissingSpan
from uw_d2.media.video_source import VideoSource


def read_verified_indices(source, clean_images, *arguments):
    """Return the indices of the frames of ``source``, each of which must equal the clean one."""
    indices = []
    for frame in source.iterate_frames(*arguments):
        indices.append(round(frame.time * 25))
        assert np.array_equal(frame.load_image(), clean_images[indices[-1]])
    return indices


# In each group of ten frames, 0 is the keyframe, 3, 6 and 9 are P-frames, and the others B-frames.
@pytest.mark.parametrize(
    ("frame_index", "lost_indices"),
    [(0, range(10)), (43, range(41, 50)), (45, [45]), (50, range(50, 60)), (98, [98])],
)
@pytest.mark.parametrize(("name", "fill_byte"), [("a.mp4", 0xFF), ("a.mkv", 0)])
def test_damaged_packet_costs_only_dependent_frames(
    tmp_path, name, fill_byte, frame_index, lost_indices
):
    path = write_clip(tmp_path / name, options={"x264-params": "scenecut=0:b-adapt=0:b-pyramid=0"})
    clean_images = decode_all_frames(path)
    source = VideoSource([overwrite_packet(path, frame_index, fill_byte)])
    assert read_verified_indices(source, clean_images) == sorted({*range(100)} - {*lost_indices})
    span = MissingSpan(lost_indices[0] / 25, (lost_indices[-1] + 1) / 25, "damaged", name)
    assert source.coverage.missing_spans == (span,)
    assert source.coverage.seconds == pytest.approx(4 - len(lost_indices) / 25)


def test_coverage_is_complete_after_resuming(tmp_path):
    clean_path = write_clip(tmp_path / "clean.mp4")
    path = remux_clip(clean_path, tmp_path / "a.mkv", lambda index, _: not 30 <= index < 50)
    source, clean_images = (
        VideoSource([overwrite_packet(path, 10)], 5),
        decode_all_frames(clean_path),
    )
    indices = read_verified_indices(source, clean_images)
    coverage, damaged_spans = source.coverage, source.damaged_spans
    assert coverage.format_failures() == [
        "a.mkv: is damaged from 0.40 s to 0.80 s, so these frames are skipped.",
        "a.mkv: has no frames from 1.20 s to 2.00 s.",
    ]
    assert Coverage.from_dict(json.loads(json.dumps(asdict(coverage)))) == coverage
    for earlier_damage in (None, damaged_spans):
        source = VideoSource([path], 5)
        assert read_verified_indices(source, clean_images, 15, earlier_damage) == indices[-5:]
        assert source.coverage == coverage


def test_damage_does_not_discard_video_with_single_keyframe(tmp_path):
    source = VideoSource([overwrite_packet(write_clip(tmp_path / "a.mp4", gop_size=250), 12)])
    assert [frame.number for frame in source.iterate_frames()][-30:] == list(range(70, 100))
    assert source.coverage.missing_spans[0].cause == "damaged"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"muxer_options": {"movflags": "+faststart"}}),
        ("fragmented.mp4", {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.avi", {"codec": "mpeg4"}),
        ("a.mpg", {"codec": "mpeg2video", "size": (96, 128)}),
        ("a.mxf", {"codec": "mpeg2video"}),
    ],
)
def test_truncated_file_keeps_its_intact_frames(tmp_path, name, options):
    path = write_clip(tmp_path / name, **options)
    content, clean_images = path.read_bytes(), decode_all_frames(path)
    for fraction in (0.45, 0.9):
        path.write_bytes(content[: int(fraction * len(content))])
        source = VideoSource([path])
        indices = read_verified_indices(source, clean_images)
        assert len(indices) == pytest.approx(100 * fraction, abs=16)
        assert source.coverage.missing_spans[-1].cause == "truncated"
        assert source.coverage.seconds == pytest.approx(len(indices) / 25, abs=0.13)

    source = VideoSource([path], end=1)
    assert len(read_verified_indices(source, clean_images)) == 25
    assert source.coverage == Coverage(0, 1)


@pytest.mark.parametrize("name", ["a.mkv", "a.ts"])
def test_overwritten_bytes_are_reported(tmp_path, name):
    path = write_clip(tmp_path / name)
    content, clean_images = bytearray(path.read_bytes()), decode_all_frames(path)
    content[len(content) // 2 : len(content) // 2 + 1500] = bytes(1500)
    path.write_bytes(content)
    source = VideoSource([path])
    indices = read_verified_indices(source, clean_images)
    assert 70 <= len(indices) < 100
    assert source.coverage.seconds == pytest.approx(len(indices) / 25, abs=0.09)


def test_transport_stream_cut_between_packets_is_reported_by_missing_b_frames(tmp_path):
    path = remux_clip(
        write_clip(tmp_path / "a.mp4"),
        tmp_path / "a.ts",
        lambda index, _: index < 61 or index == 63,
    )
    source = VideoSource([path])
    assert len(list(source.iterate_frames())) == 62
    assert source.coverage.format_failures() == [
        "a.ts: is cut off, and has no frames after 2.56 s."
    ]


def test_mp4_without_index_is_refused_with_cause(tmp_path):
    path = write_clip(tmp_path / "a.mp4", indices=range(10))
    path.write_bytes(path.read_bytes().partition(b"moov")[0])
    with pytest.raises(UserError, match="ends before its index"):
        VideoSource([path])


def test_change_of_frame_rate_is_not_a_gap(tmp_path):
    times_ms = [*range(0, 800, 40), *range(800, 20_800, 1000)]
    source = VideoSource([write_clip(tmp_path / "a.mp4", indices=range(40), times_ms=times_ms)])
    assert len(list(source.iterate_frames())) == 40
    assert not source.coverage.missing_spans
