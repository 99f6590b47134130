"""A minimal HEIC writer, since pi-heif only decodes."""

import struct
from pathlib import Path
from tempfile import TemporaryDirectory

import av


def build_box(box_type, *parts, version=None):
    content = (b"" if version is None else struct.pack(">B3x", version)) + b"".join(parts)
    return struct.pack(">I4s", 8 + len(content), box_type) + content


def encode_hevc(rgb):
    """Return the decoder configuration and the coded picture, in BT.601 with limited range."""
    with TemporaryDirectory() as directory:
        path = str(Path(directory, "image.mp4"))
        with av.open(path, "w") as container:
            parameters = "log-level=none:qp=4:colormatrix=smpte170m:range=limited"
            stream = container.add_stream("libx265", 1, {"x265-params": parameters})
            stream.cctx.height, stream.cctx.width = rgb.shape[:2]
            container.mux([*stream.encode(av.VideoFrame.from_ndarray(rgb)), *stream.encode()])
        with av.open(path) as container:
            return container.streams.video[0].cctx.extradata, bytes(next(container.demux()))


def write_heic(path, rgb, quarter_rotations=0):
    """Write ``rgb``, to be displayed after ``quarter_rotations`` counterclockwise."""
    configuration, picture = encode_hevc(rgb)
    properties = [
        build_box(b"hvcC", configuration),
        build_box(b"ispe", struct.pack(">II", rgb.shape[1], rgb.shape[0]), version=0),
        build_box(b"irot", bytes([quarter_rotations])),
    ]
    file_type = build_box(b"ftyp", b"heic", bytes(4), b"mif1heic")
    location = struct.pack(">BBHHHHII", 0x44, 0, 1, 1, 0, 1, len(file_type) + 8, len(picture))
    item = build_box(b"infe", struct.pack(">HH", 1, 0), b"hvc1\0", version=2)
    associations = build_box(b"ipma", struct.pack(">IH4B", 1, 1, 3, 0x81, 2, 0x83), version=0)
    metadata = build_box(
        b"meta",
        build_box(b"hdlr", bytes(4), b"pict", bytes(13), version=0),
        build_box(b"pitm", struct.pack(">H", 1), version=0),
        build_box(b"iloc", location, version=0),
        build_box(b"iinf", struct.pack(">H", 1), item, version=0),
        build_box(b"iprp", build_box(b"ipco", *properties), associations),
        version=0,
    )
    path.write_bytes(file_type + build_box(b"mdat", picture) + metadata)
    return path
