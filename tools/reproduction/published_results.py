"""The rows of both papers' tables: their config overrides and their published metrics.

Study names start with ``p1`` for the FW paper, "Instance Segmentation of Underwater Images by Using
Deep Learning", and with ``p2`` for the DCHAC/CASPP/CIAD paper, "Semantic segmentation method of
underwater images based on encoder-decoder architecture".
"""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Row:
    """One variant in a paper's table."""

    title: str
    published: tuple[float, ...] = ()
    """Metrics in column order. The FW paper marks mask metrics "/b" and box metrics "/s"."""
    config: str | None = None
    """A key of ``CONFIGS``, or ``None`` for a row that is not trained."""
    settings: tuple[Any, ...] = ()
    """Config overrides."""
    generation_method: str | None = None
    """A method of ``uw-d2 generate``, whose samples are added to the training data."""


_WITH_P6 = (
    *("MODEL.RPN.IN_FEATURES", ["p2", "p3", "p4", "p5", "p6"]),
    *("MODEL.ANCHOR_GENERATOR.SIZES", [[24], [48], [96], [192], [384]]),
)
_LIGHT_SEMANTIC = (
    *("semantic_realtime", "MODEL.SEM_SEG_HEAD.RESIDUAL", False, "SOLVER.AVERAGE_SPAN", 0.1),
    *("INPUT.CLASS_MIX", 0, "INPUT.COLOUR_JITTER", 0.15),
)
"""``semantic_realtime`` without its additions to the paper's architecture and training."""
_LIGHT_DEEPLAB = (
    *("MODEL.SEM_SEG_HEAD.NAME", "DeepLabV3PlusHead", "MODEL.SEM_SEG_HEAD.NORM", "BN"),
    *("MODEL.SEM_SEG_HEAD.IN_FEATURES", ["res3", "res5"]),
)
# Pairs of (config name, *overrides): the published model, and its light-backbone version.
CONFIGS: dict[str, tuple[tuple[Any, ...], tuple[Any, ...]]] = {
    "initial": (
        ("fw", *_WITH_P6, "MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone"),
        ("fw_mobilenet", *_WITH_P6, "MODEL.BACKBONE.NAME", "build_timm_fpn_backbone"),
    ),
    "fw": (("fw",), ("fw_mobilenet",)),
    "realtime": (("realtime",), ("realtime",)),
    "semantic": (("semantic",), _LIGHT_SEMANTIC),
    "deeplabv3plus": (("deeplabv3plus",), (*_LIGHT_SEMANTIC, *_LIGHT_DEEPLAB)),
}
SEMANTIC_CONFIGS = ("semantic", "deeplabv3plus")


def _build_row(
    title: str, config: str, enhancer: str, *published: float, overrides: Any = ()
) -> Row:
    return Row(title, published, config, ("INPUT.ENHANCER", enhancer, *overrides))


_NO_FLIP_OR_ROTATION = ("INPUT.RANDOM_FLIP", "none", "INPUT.ROTATION.PROBABILITY", 0)
_DEEPLAB_DECODER = ("MODEL.SEM_SEG_HEAD.DECODER", "DeepLabV3+")
_NO_CASPP = ("MODEL.SEM_SEG_HEAD.CASPP", False)
_INITIAL = _build_row("Initial", "initial", "none", 12.6, 27.5, 24.7, 57.1, 65.1)
_WAC = _build_row("WAC", "initial", "wac", 23.4, 45.6, 34.9, 57.3, 65.0)
_RAW = _build_row("DCHAC, CASPP, CIAD", "semantic", "none", 65.7)
_UIE = _build_row("DCHAC, CASPP, CIAD, UIE", "semantic", "uie", 68.3, 79.4)
SEMANTIC_METHOD_ROWS = (
    _build_row("DeepLabV3+", "deeplabv3plus", "none", 61.3, 77.5),
    Row("DFANet (quoted)", (63.2, 78.0)),
    Row("APCNet (quoted)", (65.5, 78.6)),
    _build_row("Liu et al.: DeepLabV3+, UCM", "deeplabv3plus", "ucm", 64.9, 78.5),
    _UIE,
)
# By study name: the table's title, followed by its rows.
TRAINING_STUDIES = {
    "p1-table6": (
        "FW paper, Table 6: flips and rotations",
        _build_row(
            "Without",
            "initial",
            "none",
            12.3,
            23.9,
            19.8,
            51.7,
            61.2,
            overrides=_NO_FLIP_OR_ROTATION,
        ),
        _INITIAL,
    ),
    "p1-table7": (
        "FW paper, Table 7: enhancers",
        _INITIAL,
        _build_row("MSRCR", "initial", "msrcr", 13.4, 29.2, 23.1, 46.1, 58.5),
        _build_row("ICM", "initial", "icm", 20.5, 37.6, 30.8, 56.3, 63.4),
        _build_row("RGHS", "initial", "rghs", 21.7, 42.4, 32.8, 55.9, 64.7),
        _build_row("UCM", "initial", "ucm", 18.1, 36.4, 28.0, 57.5, 65.6),
        _build_row("LAC", "initial", "lac", 22.5, 44.8, 33.6, 57.7, 65.3),
        _WAC,
    ),
    "p1-table8": (
        "FW paper, Table 8: the FPN without P6",
        _INITIAL,
        _build_row("No P6", "fw", "none", 15.7, 30.0, 25.4, 57.1, 65.2),
    ),
    "p1-table9": (
        "FW paper, Table 9: all together",
        _INITIAL,
        _build_row("FL", "fw", "lac", 23.1, 45.3, 33.9, 58.6, 67.2),
        _build_row("FW", "fw", "wac", 24.5, 48.3, 35.2, 59.1, 66.4),
        _build_row("realtime, for YOLACT", "realtime", "none", 11.6, 26.7, 22.6, 42.5, 51.3),
    ),
    "p1-wac": ("FW paper: raw against WAC", _INITIAL, _WAC),
    "p1-scenes": (
        "FW paper: augmenting a small dataset",
        _build_row("Flips and rotations", "realtime", "none"),
        _build_row("Nothing added", "realtime", "none", overrides=_NO_FLIP_OR_ROTATION),
        Row("Those and generated scenes", (), "realtime", generation_method="fast"),
        Row("Those and copy-paste", (), "realtime", generation_method="copy-paste"),
    ),
    "p2-table3": (
        "DCHAC/CASPP/CIAD paper, Table 3: each class",
        *(row for row in SEMANTIC_METHOD_ROWS if row.config),
    ),
    "p2-table4": ("DCHAC/CASPP/CIAD paper, Table 4: methods", *SEMANTIC_METHOD_ROWS),
    "p2-table6": (
        "DCHAC/CASPP/CIAD paper, Table 6: modules",
        _build_row(
            "DCHAC, DeepLabV3+ decoder",
            "semantic",
            "none",
            60.2,
            overrides=(*_NO_CASPP, *_DEEPLAB_DECODER),
        ),
        _build_row("DCHAC, CIAD", "semantic", "none", 61.9, overrides=_NO_CASPP),
        _build_row(
            "DCHAC, CASPP, DeepLabV3+ decoder", "semantic", "none", 64.3, overrides=_DEEPLAB_DECODER
        ),
        _RAW,
        _UIE,
    ),
    "p2-uie": ("DCHAC/CASPP/CIAD paper: raw against UIE", _RAW, _UIE),
}

ENHANCERS = ("none", "msrcr", "icm", "rghs", "ucm", "lac", "wac")
# By study name: the metric's key, its heading, and its mean over the FW paper's six images for each
# of ENHANCERS. The values that its Table 3 calls RMS contrast match local_contrast.
QUALITY_METRICS = {
    "p1-table2": ("entropy", "Entropy", (6.894, 6.395, 7.192, 7.599, 7.372, 7.368, 7.58)),
    "p1-table3": (
        "local_contrast",
        "Contrast",
        (5.403, 5.287, 6.198, 7.821, 7.183, 10.682, 13.015),
    ),
    "p1-table4": (
        "average_gradient",
        "Average gradient",
        (2.994, 3.121, 3.474, 4.358, 4.014, 6.005, 7.442),
    ),
    "p1-table5": ("uciqe_a", "UCIQE", (0.351, 0.223, 0.389, 0.45, 0.429, 0.429, 0.455)),
}
# By row label: the config to measure, and the published values of measure_complexity's keys.
COMPLEXITY = {
    "DeepLabV3+": ("deeplabv3plus", {"parameters": 213.1, "rate": 0.4}),
    "DFANet (quoted, 512x1024)": (None, {"parameters": 7.8, "work": 1.7, "rate": 160.0}),
    "CANet (quoted, 640x360)": (None, {"parameters": 19.7, "work": 6.2, "rate": 72.0}),
    "semantic": ("semantic", {"parameters": 9.6, "work": 1.8, "rate": 125.0}),
    "semantic_realtime": ("semantic_realtime", {}),
    "semantic_accurate": ("semantic_accurate", {}),
}
