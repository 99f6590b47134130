"""Small videos of a panning camera, and their frames as PyAV decodes them."""

from fractions import Fraction

import av
import numpy as np

from tests.helpers import build_image

FRAME_RATE, FRAME_COUNT, KEYFRAME_INTERVAL = 25, 100, 10
X264 = {"x264-params": "scenecut=0:b-adapt=0"}


def render_frame(index, size=(48, 64)):
    return np.roll(build_image(size=size), 3 * index, axis=1) // 2 + 60


def write_clip(
    path,
    codec="libx264",
    options=X264,
    indices=range(FRAME_COUNT),
    times_ms=None,
    size=(48, 64),
    muxer_options=None,
    **codec_attributes,
):
    """Write ``render_frame`` of ``indices``, at ``times_ms`` or else at ``FRAME_RATE``."""
    container_format = {".mod": "vob", ".ts": "mpegts"}.get(path.suffix)
    with av.open(str(path), "w", container_format, options=muxer_options) as container:
        stream = container.add_stream(codec, FRAME_RATE, options if "x26" in codec else {})
        stream.cctx.height, stream.cctx.width = size
        stream.cctx.gop_size, stream.cctx.bit_rate = KEYFRAME_INTERVAL, 200 * size[0] * size[1]
        stream.cctx.max_b_frames = 2 if codec in ("libx264", "mpeg2video", "mpeg4") else 0
        if times_ms is not None:
            stream.cctx.time_base = Fraction(1, 1000)
        for name, value in codec_attributes.items():
            setattr(stream.cctx, name, value)
        for position, index in enumerate(indices):
            frame = av.VideoFrame.from_ndarray(render_frame(index, size))
            if times_ms is not None:
                frame.pts, frame.time_base = times_ms[position], Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def decode_all_frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def remux_clip(source_path, path, edit_packet):
    """Copy the packets for which ``edit_packet(frame_index, packet)`` is true."""
    with av.open(str(source_path)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size and edit_packet(
                round(packet.pts * packet.time_base * FRAME_RATE), packet
            ):
                packet.stream = stream
                target.mux(packet)
    return path


def overwrite_packet(path, frame_index, fill_byte=0xFF):
    """Destroy the packet of ``frame_index`` in an MP4 or Matroska file."""
    with av.open(str(path)) as container:
        packet = sorted((p for p in container.demux(video=0) if p.size), key=lambda p: p.pts)[
            frame_index
        ]
        content = path.read_bytes()
        start = content.index(bytes(packet), packet.pos)
        path.write_bytes(
            content[:start] + bytes([fill_byte]) * packet.size + content[start + packet.size :]
        )
    return path
