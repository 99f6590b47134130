"""Underwater image enhancement and quality metrics. Requires neither torch nor Detectron2."""

from uw_d2.enhance.metrics import quality
from uw_d2.enhance.registry import VideoEnhancer, enhance, get_method_names, register_method
from uw_d2.enhance.temporal_smoothing import steady

__all__ = ["VideoEnhancer", "enhance", "get_method_names", "quality", "register_method", "steady"]
