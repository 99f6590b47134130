"""Sampling, seeking and chapters of intact videos."""

import math
import shutil
from datetime import UTC, datetime

import av
import numpy as np
import pytest

from tests.media.synthetic_clips import decode_all_frames, write_clip
from uw_d2.errors import UserError
from uw_d2.media import video_file
from uw_d2.media.coverage import Coverage, MissingSpan
from uw_d2.media.inputs import find_media, group_chapters
from uw_d2.media.video_source import VideoSource

OPEN_GOP = {"x264-params": "scenecut=0:b-adapt=0:open-gop=1"}
CLIPS = {
    "a.mp4": {},
    "open-gop.ts": {"options": OPEN_GOP},
    "open-gop.mkv": {"options": OPEN_GOP},
    "intra-refresh.mkv": {"options": {"x264-params": "intra-refresh=1:bframes=0"}},
    "hevc.mov": {
        "codec": "libx265",
        "options": {"x265-params": "log-level=none:pools=none", "preset": "ultrafast"},
    },
    "h264.avi": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "a.mpeg": {"codec": "mpeg2video", "size": (96, 128)},
    "a.mod": {"codec": "mpeg2video"},
    "a.mxf": {"codec": "mpeg2video"},
}


def describe_frames(frames):
    return [(frame.number, frame.time, frame.load_image().tobytes()) for frame in frames]


@pytest.mark.parametrize("name", CLIPS)
def test_sampled_resumed_and_random_frames_equal_those_of_full_decoding(tmp_path, name):
    path = write_clip(tmp_path / name, **CLIPS[name])
    images = decode_all_frames(path)
    assert list(find_media([tmp_path]).files.values()) == [path]
    for rate in (0.7, 4, 25):
        numbers = {math.floor((index / 25 + 0.002) * rate): index for index in range(99, -1, -1)}
        expected = [
            (n, index / 25, images[index].tobytes()) for n, index in sorted(numbers.items())
        ]
        source = VideoSource([path], rate)
        assert describe_frames(source.iterate_frames()) == expected
        assert source.coverage == Coverage(0, pytest.approx(4))
        first_number = len(expected) * 2 // 3
        assert describe_frames(source.iterate_frames(first_number, [])) == expected[first_number:]
        assert source.coverage == Coverage(0, pytest.approx(4))
        sample = expected[:: max(len(expected) // 5 - 1, 1)]
        assert describe_frames(source.read_frame(number) for number, _, _ in sample) == sample
    with pytest.raises(UserError, match="has no frame 100"):
        source.read_frame(100)


def test_start_and_end_limit_frames_and_coverage(tmp_path):
    path = write_clip(tmp_path / "a.mp4")
    source = VideoSource([path], 2, start=1.1, end=2.5)
    assert [(frame.number, frame.time) for frame in source.iterate_frames()] == [
        (2, 1.12),
        (3, 1.52),
        (4, 2.0),
    ]
    assert source.coverage == Coverage(1.1, 2.5)
    assert source.read_frame(2).time == 1.12
    with pytest.raises(UserError, match="no frame between --start 9"):
        list(VideoSource([path], 2, start=9).iterate_frames())


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_every_frame_is_taken_when_timestamps_jitter(tmp_path, suffix):
    times_ms = (40 * np.arange(100) + np.random.default_rng(0).integers(-15, 16, 100) + 15).tolist()
    source = VideoSource([write_clip(tmp_path / f"a.{suffix}", times_ms=times_ms)])
    frames = describe_frames(source.iterate_frames())
    assert [time for _, time, _ in frames] == pytest.approx(
        (np.array(times_ms) - times_ms[0]) / 1000
    )
    assert len({number for number, _, _ in frames}) == 100
    assert not source.coverage.missing_spans
    assert describe_frames(source.iterate_frames(frames[57][0], [])) == frames[57:]
    for number, time, content in frames[::9]:
        found = describe_frames([source.read_frame(number), source.read_frame(number, time)])
        assert found == [(number, time, content)] * 2


@pytest.mark.parametrize("repeat_count", [1, 2])
def test_transport_stream_is_continuous_where_its_clock_restarts(
    tmp_path, monkeypatch, repeat_count
):
    monkeypatch.setattr(video_file, "_MIN_MPEG_SEEK_BYTES", 0)
    path = write_clip(tmp_path / "a.ts")
    images = decode_all_frames(path) * repeat_count
    path.write_bytes(path.read_bytes() * repeat_count)
    expected = [(n, 5 * n / 25, images[5 * n].tobytes()) for n in range(20 * repeat_count)]
    source = VideoSource([path], 5)
    assert describe_frames(map(source.read_frame, range(len(expected))[::-3])) == expected[::-3]
    assert describe_frames(source.iterate_frames()) == expected
    assert source.coverage == Coverage(0, pytest.approx(4 * repeat_count))


def test_chapters_are_grouped_by_directory_and_recording(tmp_path):
    recordings = [
        ("GX010007.MP4", "GX020007.MP4", "gx030007.mp4"),
        ("GH010007.MP4",),
        ("GOPR0007.MP4", "GP010007.MP4"),
        ("GX010008.MP4",),
        ("day2/GX020007.MP4",),
        ("dive.mp4",),
    ]
    expected = {tuple(tmp_path / name for name in names) for names in recordings}
    assert set(group_chapters(path for paths in expected for path in paths[::-1])) == expected


def test_chapters_form_one_timeline_in_which_absent_ones_are_gaps(tmp_path):
    paths = [
        write_clip(tmp_path / f"GX0{n + 1}0001.MP4", indices=range(30 * n, 30 * n + 30))
        for n in range(3)
    ]
    images = [image for path in paths for image in decode_all_frames(path)]
    expected = [
        (n, pytest.approx(index / 25), images[index].tobytes())
        for n, index in enumerate(range(0, 90, 25))
    ]
    source = VideoSource(paths, 1)
    assert describe_frames(source.iterate_frames()) == expected
    assert source.coverage == Coverage(0, pytest.approx(3.6))
    assert describe_frames(map(source.read_frame, range(4))) == expected
    assert describe_frames(source.iterate_frames(2, [])) == expected[2:]

    source = VideoSource([paths[0], paths[2]], 1, end=9)
    assert describe_frames(source.iterate_frames())[-1] == expected[-1]
    assert source.coverage.missing_spans == (
        MissingSpan(1.2, 2.4, "missing chapter", "GX020001.MP4"),
    )
    assert source.coverage.seconds == pytest.approx(2.4)

    shutil.move(paths[0], tmp_path / "elsewhere.mp4")
    paths[2].write_bytes(paths[2].read_bytes()[:500])
    source = VideoSource(paths[1:], 1)
    assert describe_frames(source.iterate_frames())[-1] == expected[2]
    assert source.coverage.missing_spans == (
        MissingSpan(0, 1.2, "missing chapter", "GX010001.MP4"),
        MissingSpan(2.4, None, "unreadable", "GX030001.MP4"),
    )


@pytest.mark.parametrize(
    ("location", "position"),
    [
        ("-16.5000+145.7500/", (-16.5, 145.75)),
        ("+4330.00-00815.00+12/", (43.5, -8.25)),
        ("+00.0+000.0/", None),
    ],
)
def test_recording_time_and_position_are_read_from_tags(tmp_path, location, position):
    with av.open(str(tmp_path / "a.mov"), "w") as container:
        container.metadata.update(creation_time="2026-05-04T10:00:00Z", location=location)
        stream = container.add_stream("mpeg4", 25)
        container.mux([*stream.encode(av.VideoFrame(640, 480, "yuv420p")), *stream.encode()])
    source = VideoSource([tmp_path / "a.mov"])
    assert (source.recording_time, source.position) == (
        datetime(2026, 5, 4, 10, tzinfo=UTC),
        position,
    )
