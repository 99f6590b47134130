import numpy as np
import pytest

from tests.survey.synthetic_transects import detect_by_color
from uw_d2.inference import onnx_backend


@pytest.fixture
def network_calls(monkeypatch):
    """Replace ONNX networks with ones that classify by color, and list their input shapes.

    An instance model detects red, green and blue shapes. A semantic model assigns the index of
    the brightest channel.
    """
    input_shapes, open_onnx = [], onnx_backend.open_onnx

    def run_network(image, *parameters):
        input_shapes.append(image.shape)
        if parameters:
            return detect_by_color(image)
        channels = image[::2, ::2].argmax(2)
        return [np.float32(channels == np.arange(8)[:, None, None])]

    monkeypatch.setattr(onnx_backend, "open_onnx", lambda *args: (run_network, open_onnx(*args)[1]))
    return input_shapes
