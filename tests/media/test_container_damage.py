"""Missing frames that only the structure of a container reveals."""

import av
import numpy as np
import pytest

from tests.media.synthetic_clips import render_frame, write_clip
from uw_d2.media.video_source import VideoSource

DV_FRAME_SIZE = 144_000


def read_video(path):
    """Return the indices of the frames, and the missing spans."""
    source = VideoSource([path])
    indices = [round(frame.time * 25) for frame in source.iterate_frames()]
    return indices, source.coverage.missing_spans


def test_wmv_with_longer_audio_is_truncated_only_if_bytes_are_missing(tmp_path):
    path = tmp_path / "a.wmv"
    with av.open(str(path), "w") as container:
        video, audio = container.add_stream("wmv2", 25), container.add_stream("mp2", 48_000)
        video.cctx.height, video.cctx.width = 48, 64
        for index in range(50):
            container.mux(video.encode(av.VideoFrame.from_ndarray(render_frame(index))))
        container.mux(video.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8 * 48_000), np.int16), "s16", "stereo")
        silence.sample_rate, silence.pts = 48_000, 0
        container.mux([*audio.encode(silence), *audio.encode()])
    assert read_video(path) == (list(range(50)), ())
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4])
    indices, spans = read_video(path)
    assert len(indices) < 50
    assert spans[-1].cause == "truncated"


def test_damaged_dv_header_costs_only_its_frame(tmp_path):
    path = write_clip(tmp_path / "a.dv", "dvvideo", indices=range(12), size=(576, 720))
    clean_image = list(VideoSource([path]).iterate_frames())[9].load_image()
    content = bytearray(path.read_bytes())
    content[6 * DV_FRAME_SIZE : 6 * DV_FRAME_SIZE + 1500] = bytes(1500)
    path.write_bytes(content)
    indices, spans = read_video(path)
    assert indices == [*range(6), *range(7, 12)]
    assert [(span.start, span.end) for span in spans] == [pytest.approx((0.24, 0.28))]
    assert np.array_equal(VideoSource([path]).read_frame(9).load_image(), clean_image)


def test_pal_dv_cut_at_multiple_of_ntsc_frame_size_is_truncated(tmp_path):
    path = write_clip(tmp_path / "a.dv", "dvvideo", indices=range(4), size=(576, 720))
    path.write_bytes(path.read_bytes()[: 3 * 120_000])
    indices, spans = read_video(path)
    assert (indices, spans[-1].cause) == ([0, 1], "truncated")


def test_matroska_damage_in_last_second_is_reported(tmp_path):
    path = write_clip(tmp_path / "a.mkv", "ffv1", indices=range(20))
    with av.open(str(path)) as container:
        position = [packet.pos for packet in container.demux(video=0)][16]
    content = bytearray(path.read_bytes())
    content[position - 8 : position + 8] = bytes(16)
    path.write_bytes(content)
    indices, spans = read_video(path)
    assert len(indices) < 20
    assert sum(span.end - span.start for span in spans) == pytest.approx((20 - len(indices)) / 25)
