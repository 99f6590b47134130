import errno
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.helpers import build_image
from uw_d2.errors import UserError
from uw_d2.media.frame_source import SourceFrame
from uw_d2.media.video_source import VideoSource

VARIABLE_TIMES_MS = [0, 40, 80, 200, 240, 600, 640, 680, 1000, 1040]


def write_test_video(
    path,
    times_ms=VARIABLE_TIMES_MS,
    size=(96, 128),
    video_codec="libx264",
    audio_codec="aac",
    rotation=0,
    **options,
):
    """Write frames at ``times_ms``, and a 440 Hz tone of the same duration."""
    with av.open(str(path), "w", options=options) as target:
        target.metadata["creation_time"] = "2026-05-04T10:00:00.000000Z"
        video_stream = target.add_stream(video_codec, 25)
        video_stream.cctx.height, video_stream.cctx.width = size
        video_stream.cctx.pix_fmt = "bgr0" if video_codec == "ffv1" else "yuv420p"
        video_stream.cctx.bit_rate = 4_000_000
        if path.suffix != ".avi":
            video_stream.cctx.time_base = Fraction(1, 1000)
        if rotation:
            video_stream.set_display_rotation(rotation)
        audio_stream = target.add_stream(audio_codec, 44_100, layout="mono")
        for time_ms in times_ms:
            frame = av.VideoFrame.from_ndarray(build_image(size=size) // 2 + 60, "rgb24")
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            target.mux(video_stream.encode(frame))
        wave = np.sin(np.arange(44 * times_ms[-1]) * 2 * np.pi * 440 / 44_100, dtype=np.float32)
        samples = av.AudioFrame.from_ndarray(wave[None] / 2, "flt", "mono")
        samples.pts, samples.rate, samples.time_base = 0, 44_100, Fraction(1, 44_100)
        target.mux(
            [*video_stream.encode(None), *audio_stream.encode(samples), *audio_stream.encode(None)]
        )
    return path


def rewrite_video(path, output_path, transform=SourceFrame.load_image):
    VideoSource([path]).rewrite_video(output_path, transform)


def measure_frequency_and_duration(path):
    with av.open(str(path)) as source:
        wave = np.hstack([frame.to_ndarray()[0] for frame in source.decode(audio=0)])
        seconds = len(wave) / source.streams.audio[0].cctx.rate
    return np.abs(np.fft.rfft(wave)).argmax() / seconds, seconds


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("é 1:2.MP4", {}),
        ("a.mov", {"audio_codec": "pcm_s16le"}),
        ("a.mkv", {"video_codec": "ffv1", "audio_codec": "flac", "size": (95, 127)}),
        ("a.mts", {"audio_codec": "ac3"}),
        (
            "a.avi",
            {"video_codec": "mpeg4", "audio_codec": "pcm_s16le", "times_ms": range(0, 1080, 40)},
        ),
    ],
)
def test_rewrite_preserves_timestamps_colors_and_audio(tmp_path, name, options):
    source, target = (
        write_test_video(tmp_path / name, **options),
        tmp_path / "new/directory/out.mp4",
    )
    rewrite_video(source, target, lambda frame: 255 - frame.load_image())
    with av.open(str(target)) as container:
        frames = list(container.decode(video=0))
        assert (container.streams.video[0].cctx.name, frames[0].format.name) == ("h264", "yuv420p")
    times_ms = [1000 * (frame.time - frames[0].time) for frame in frames]
    assert times_ms == pytest.approx(list(options.get("times_ms", VARIABLE_TIMES_MS)), abs=1)
    source_rgb, output_rgb = (
        VideoSource([path]).read_frame(0).load_image().astype(int) for path in (source, target)
    )
    errors = 255 - source_rgb - output_rgb[: source_rgb.shape[0], : source_rgb.shape[1]]
    assert np.abs(errors).mean() < 6
    assert np.abs(errors.mean((0, 1))).max() < 1.5
    assert measure_frequency_and_duration(target) == pytest.approx((440, 1.04), rel=0.08)


def test_rewrite_applies_rotation_and_preserves_creation_time(tmp_path):
    rewrite_video(write_test_video(tmp_path / "a.mp4", rotation=90), tmp_path / "b.mp4")
    with av.open(str(tmp_path / "b.mp4")) as container:
        frame = next(container.decode(video=0))
        assert container.metadata["creation_time"].startswith("2026-05-04T10")
    expected = np.rot90(build_image(size=(96, 128)) // 2 + 60).astype(int)
    assert frame.rotation == 0
    assert np.abs(frame.to_ndarray(format="rgb24") - expected).mean() < 7


@pytest.mark.parametrize("content_type", ["header", "text", "playlist"])
def test_invalid_video_raises_user_error_and_writes_no_file(tmp_path, content_type):
    valid_path = write_test_video(tmp_path / "valid.mp4", movflags="+faststart")
    contents = {
        "header": valid_path.read_bytes().partition(b"mdat")[0],
        "text": b"no video",
        "playlist": b"ffconcat version 1.0\nfile valid.mp4\n",
    }
    (tmp_path / "invalid.mp4").write_bytes(contents[content_type])
    with pytest.raises(UserError, match=r"invalid\.mp4"):
        rewrite_video(tmp_path / "invalid.mp4", tmp_path / "out/invalid.mp4")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.parametrize("max_bytes", [10, 2000])
def test_write_error_names_output_and_not_source(tmp_path, limit_file_size, max_bytes):
    source_path, output_path = write_test_video(tmp_path / "source.mp4"), tmp_path / "output.mp4"
    with pytest.raises(OSError) as raised, limit_file_size(max_bytes):
        rewrite_video(source_path, output_path)
    assert (raised.value.errno, raised.value.filename) == (errno.EFBIG, str(output_path))
    assert list(tmp_path.iterdir()) == [source_path]


@pytest.mark.parametrize("audio_codec", ["aac", "pcm_s16le"])
def test_rewrite_joins_sampled_frames_and_audio_of_chapters(tmp_path, audio_codec):
    times_ms = range(0, 1000, 40)
    paths = [
        write_test_video(tmp_path / f"GX0{n}0001.MP4", times_ms, audio_codec=audio_codec)
        for n in (1, 2)
    ]
    source = VideoSource(paths, 5)
    source.rewrite_video(tmp_path / "out.mp4", SourceFrame.load_image)
    with av.open(str(tmp_path / "out.mp4")) as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([frame.time for frame in source.iterate_frames()], abs=0.001)
    assert len(times) == 10
    assert measure_frequency_and_duration(tmp_path / "out.mp4") == pytest.approx((440, 2), rel=0.08)
