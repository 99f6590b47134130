from tests.survey.synthetic_transects import detect_by_color, read_table, write_transect_video
from uw_d2.inference import onnx_backend
from uw_d2.survey import frame_inference
from uw_d2.survey.frame_store import read_frame_store
from uw_d2.workflows.survey import survey


class MockGpuNetwork:
    device = "cuda:0"

    def __init__(self):
        self.batch_sizes = []

    def run_batch(self, images, *_):
        self.batch_sizes.append(len(images))
        return list(map(detect_by_color, images))


def test_batches_on_gpu_give_same_tables_as_single_frames(model_calls, tmp_path, monkeypatch):
    write_transect_video(video := tmp_path / "a.mp4", frame_count=11, background_width=1000)
    survey("urpc", [video], tmp_path / "single")
    network, open_onnx = MockGpuNetwork(), onnx_backend.open_onnx
    monkeypatch.setattr(onnx_backend, "open_onnx", lambda *args: (network, open_onnx(*args)[1]))
    monkeypatch.setattr(frame_inference, "is_exported", lambda path: False)
    frame_inference._load_predictor.cache_clear()
    survey("urpc", [video], tmp_path / "batched")
    assert network.batch_sizes == [8, 3]
    for name in ("summary.csv", "detections.csv", "individuals.csv"):
        assert read_table(tmp_path / "batched" / name) == read_table(tmp_path / "single" / name)


def test_review_frame_without_ignored_regions_is_not_recompressed(model_calls, tmp_path):
    write_transect_video(video := tmp_path / "a.mp4", frame_count=2, background_width=800)
    survey("urpc", [video], tmp_path / "out")
    (review_frame,) = tmp_path.glob("out/review/a/*.jpg")
    with read_frame_store(next(tmp_path.glob("out/journals/*.sqlite"))) as store:
        assert review_frame.read_bytes() == store.get_image(store.review_slots[0]).jpeg
