import socketserver
import threading
import time

import pytest

from uw_d2.utils.model_hub import fetch_hub_file

constants = pytest.importorskip("huggingface_hub.constants")


@pytest.fixture
def stall_hub(monkeypatch):
    """A function that points the client at a server that never responds, and returns its log."""
    requests = []

    class StalledHandler(socketserver.BaseRequestHandler):
        def handle(self):
            requests.append(self.request.recv(200))
            time.sleep(1)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), StalledHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def redirect_client():
            endpoint = f"http://127.0.0.1:{server.server_address[1]}"
            template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
            monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
            monkeypatch.setattr(constants, "ENDPOINT", endpoint)
            return requests

        yield redirect_client
        server.shutdown()


def test_cached_sam_loads_without_a_request(stall_hub):
    pytest.importorskip("transformers")
    from uw_d2.inference.sam_predictor import INPUT_SIZE, load_sam

    load_sam("facebook/sam2.1-hiera-tiny", INPUT_SIZE)
    requests = stall_hub()
    load_sam("facebook/sam2.1-hiera-tiny", INPUT_SIZE)
    assert not requests


def test_cached_timm_backbone_loads_without_a_request(stall_hub):
    pytest.importorskip("detectron2")
    from detectron2.config import get_cfg

    from uw_d2.checkpoint.backbone_weights import read_backbone_weights
    from uw_d2.modeling.backbone.timm_backbone import TimmBackbone

    cfg = get_cfg()
    cfg.INPUT.FORMAT = "RGB"
    cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD = [123.675, 116.28, 103.53], [58.395, 57.12, 57.375]
    source = "hf://timm/mobilenetv2_100.ra_in1k"
    backbone = TimmBackbone(name="mobilenetv2_100", freeze_at=0, freeze_norms=False)
    read_backbone_weights(source, cfg, backbone)
    requests = stall_hub()
    assert read_backbone_weights(source, cfg, backbone)
    assert not requests


def test_uncached_file_fails_after_one_timeout(stall_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.5)
    requests = stall_hub()
    with pytest.raises(OSError, match="timed out"):
        fetch_hub_file("example/uncached", "config.json")
    assert sum(b"example/uncached" in request for request in requests) == 1
