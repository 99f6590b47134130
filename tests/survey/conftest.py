import pytest

from tests.survey.synthetic_transects import detect_by_color
from uw_d2.inference import onnx_backend
from uw_d2.survey import frame_inference


@pytest.fixture
def model_calls(monkeypatch):
    """Replace ONNX networks with `detect_by_color`. Yields the input shape of every call."""
    input_shapes, open_onnx = [], onnx_backend.open_onnx

    def run_network(image, *_):
        input_shapes.append(image.shape)
        return detect_by_color(image)

    monkeypatch.setattr(onnx_backend, "open_onnx", lambda *args: (run_network, open_onnx(*args)[1]))
    frame_inference._load_predictor.cache_clear()
    yield input_shapes
    frame_inference._load_predictor.cache_clear()
