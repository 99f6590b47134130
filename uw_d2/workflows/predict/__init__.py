"""Running a model on images and videos, and writing its predictions and overlays."""

from uw_d2.workflows.predict.workflow import PredictionSummary, predict_files

__all__ = ["PredictionSummary", "predict_files"]
