"""Frames are RGB as a player displays them."""

from fractions import Fraction

import av
import numpy as np
import pytest
from av.codec.context import Flags

from tests.helpers import build_image
from tests.media.synthetic_clips import render_frame, write_clip
from uw_d2.media.video_source import VideoSource


def write_frames(path, frames, configure_stream=lambda stream: None, **options):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "4", "preset": "ultrafast", **options})
        stream.cctx.height, stream.cctx.width = frames[0].height, frames[0].width
        configure_stream(stream)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return path


def measure_error(frame, expected):
    assert frame.size == expected.shape[:2]
    return np.abs(frame.load_image().astype(int) - expected).mean()


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_rotations", range(4))
def test_display_matrix_and_pixel_aspect_are_applied(tmp_path, quarter_rotations, is_mirrored):
    def configure_stream(stream):
        stream.cctx.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90 * quarter_rotations, hflip=is_mirrored)

    stored_frame = av.VideoFrame.from_ndarray(render_frame(0, (192, 192)))
    frame = VideoSource(
        [write_frames(tmp_path / "a.mp4", [stored_frame], configure_stream)]
    ).read_frame(0)
    expected = np.rot90(render_frame(0, (192, 256)), quarter_rotations)
    assert measure_error(frame, np.fliplr(expected) if is_mirrored else expected) < 3
    assert frame.load_image((30, 20)).shape == (30, 20, 3)


@pytest.mark.parametrize(
    ("size", "tag", "weights", "is_full_range"),
    [
        ((720, 1280), None, (0.2126, 0.0722), False),
        ((720, 1280), 6, (0.299, 0.114), False),
        ((576, 720), None, (0.299, 0.114), False),
        ((48, 64), 1, (0.2126, 0.0722), True),
    ],
)
def test_color_matrix_follows_tag_or_frame_size(tmp_path, size, tag, weights, is_full_range):
    red, green, blue = color = 30, 170, 110
    luma = weights[0] * red + (1 - sum(weights)) * green + weights[1] * blue
    chroma = np.array([(blue - luma) / (1 - weights[1]), (red - luma) / (1 - weights[0])]) / 2
    values = (
        [luma, *(chroma + 128)]
        if is_full_range
        else [16 + luma * 219 / 255, *(chroma * 224 / 255 + 128)]
    )
    frame = av.VideoFrame(size[1], size[0], "yuv420p")
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(bytes([round(value)]) * plane.buffer_size)

    def configure_stream(stream):
        if tag:
            stream.cctx.colorspace, stream.cctx.color_range = tag, 1 + is_full_range

    frame = VideoSource([write_frames(tmp_path / "a.mp4", [frame], configure_stream)]).read_frame(0)
    for rgb in (frame.load_image(), frame.load_image((24, 32))):
        assert rgb.mean((0, 1)) == pytest.approx(color, abs=2.5)


@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_frame_shows_its_first_field(tmp_path, field_order):
    is_first_field = np.arange(96)[:, None, None] % 2 == (field_order == "bff")
    static_stripes = np.tile(np.uint8([60, 90]), 48)[:, None, None]
    fields = [
        np.roll(build_image(size=(96, 128))[..., [0, 0, 0]], 8 * index, 1) for index in range(40)
    ]
    for field in fields:
        field[:, :32] = static_stripes
    images = [np.where(is_first_field, fields[i], fields[i + 1]) for i in range(0, 40, 2)]

    def configure_stream(stream):
        stream.cctx.flags |= Flags.interlaced_dct
        stream.cctx.gop_size = 5

    frames = list(map(av.VideoFrame.from_ndarray, images))
    source = VideoSource(
        [
            write_frames(
                tmp_path / "a.mts", frames, configure_stream, **{"x264-params": f"{field_order}=1"}
            )
        ]
    )
    frames = list(source.iterate_frames())
    assert [frame.number for frame in frames] == list(range(20))
    for frame in frames:
        expected = fields[2 * frame.number]
        assert (
            measure_error(frame, expected)
            < np.abs(images[frame.number] - expected.astype(int)).mean() / 3
        )
        assert np.array_equal(source.read_frame(frame.number).load_image(), frame.load_image())


def test_dv_is_read_in_square_pixels(tmp_path):
    options = {"indices": range(3), "size": (576, 720), "sample_aspect_ratio": Fraction(64, 45)}
    path = write_clip(tmp_path / "a.dv", "dvvideo", **options)
    source = VideoSource([path])
    frames = list(source.iterate_frames())
    assert measure_error(frames[0], render_frame(0, (576, 1024))) < 3
    assert (len(frames), source.coverage.missing_spans) == (3, ())
    path.write_bytes(path.read_bytes()[:-50_000])
    assert len(list(source.iterate_frames())) == 2
    assert source.coverage.missing_spans
