"""Wall time and peak memory of every command and Python entry point, in a new process."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from aod_training.training import find_images
from benchmarks.surveys import write_dive_video
from benchmarks.timing import Table, time_function
from uw_d2.errors import UserError
from uw_d2.generate.synthetic.seabed import write_seabed_dataset
from uw_d2.inference.loading import load_model
from uw_d2.media.image_io import read_image
from uw_d2.utils.progress import track_progress

_INPUT_SIZES = (4, 40, 400)
"""Input sizes: the number of images, or the video's duration in seconds."""
_PER_IMAGE_SCRIPT = (
    "import sys, uw_d2; from pathlib import Path; {}\n"
    "for path in Path(sys.argv[1]).rglob('*.jpg'): process(uw_d2.read_image(path))"
)
_COMMANDS = {
    "check": "check {data} --sheet {output}.jpg",
    "convert": "convert {data} -o {output} --to coco",
    "enhance": "enhance {data} -o {output}",
    "quality": "quality {data}",
    "predict urpc": "predict urpc {data} -o {output}",
    "predict suim": "predict suim {data} -o {output}",
    "survey": "survey urpc {video} -o {output}",
    "generate, copy-paste": "generate {data} -o {output} --method copy-paste --count 1",
    "train, 10 steps": "train {data} -o {output} SOLVER.MAX_ITER 10",
    "evaluate": "evaluate urpc {predictions}",
}
_PYTHON_SCRIPTS = {
    "load_model": _PER_IMAGE_SCRIPT.format("process = uw_d2.load_model('urpc')"),
    "enhance": _PER_IMAGE_SCRIPT.format("from uw_d2.enhance import enhance as process"),
    "register_dataset": "import sys, uw_d2; uw_d2.register_dataset('reef', sys.argv[1])",
}
_SIZE_INDEPENDENT_COMMANDS = {"--help": "--help", "export": "export urpc -o {output}.onnx"}


def measure_commands(filters: Sequence[str] = ()) -> Table:
    """Measure seconds and peak megabytes on newly generated synthetic data.

    Args:
        filters: If not empty, only commands whose name contains one of these are measured.
    """
    table: dict[str, dict[str, str]] = {}
    empty_cells = dict.fromkeys(map(str, _INPUT_SIZES), "")
    with tempfile.TemporaryDirectory() as directory:
        for size in _INPUT_SIZES:
            paths = _write_inputs(Path(directory, str(size)), size)
            commands = _COMMANDS | (_SIZE_INDEPENDENT_COMMANDS if size == _INPUT_SIZES[0] else {})
            cases = {
                f"`uw-d2 {name}`": ["-m", "uw_d2.cli", *command.split()]
                for name, command in commands.items()
            }
            cases |= {f"`{name}`": ["-c", code, "{data}"] for name, code in _PYTHON_SCRIPTS.items()}
            progress = track_progress(cases.items(), f"{size} images")
            for index, (name, templates) in enumerate(progress):
                if not filters or any(substring in name for substring in filters):
                    output = Path(directory, f"output-{size}-{index}")
                    arguments = [template.format(output=output, **paths) for template in templates]
                    row = table.setdefault(name, {"": name} | empty_cells)
                    row[str(size)] = _measure_process(arguments)
    return list(table.values())


def measure_long_survey(model: Path, image_directory: Path) -> Table:
    """Measure a survey of the first 6 and of all 60 minutes of a video, at one frame per second.

    Args:
        model: The model to run.
        image_directory: The images that the video pans across.
    """
    with tempfile.TemporaryDirectory() as directory:
        write_dive_video(
            video := Path(directory, "dive.mp4"), image_directory, 3600, zoom=1, rate=1
        )
        command = ["-m", "uw_d2.cli", "survey", str(model), str(video), "-o"]
        return [
            {"video": end, "survey": _measure_process([*command, f"{directory}/{n}", "--end", end])}
            for n, end in enumerate(["6:00", "60:00"])
        ]


def measure_prediction_latency(models: Sequence[Path], directory: Path, seconds: float) -> Table:
    """Time prediction through the Python API and through ``uw-d2 predict``.

    Args:
        models: The models to time.
        directory: The input images.
        seconds: How long to time the Python API, per model.
    """
    paths = find_images(directory)
    images = [read_image(path) for path in paths[:50]]
    return [
        {
            "model": model.name,
            "Python, per image": f"{time_function(load_model(model), images, seconds):.3f} s",
            "command, 1 image": f"{_time_predict_command(model, paths[0]):.1f} s",
            f"command, {len(paths)} images": f"{_time_predict_command(model, directory):.1f} s",
        }
        for model in models
    ]


def _write_inputs(directory: Path, size: int) -> dict[str, Path]:
    """Write the inputs of ``_COMMANDS``, and return their paths by placeholder name."""
    data, video, output = directory / "data", directory / "dive.mp4", directory / "predictions"
    write_seabed_dataset(data, {"train": size * 3 // 4, "val": size // 4}, seed=size)
    write_dive_video(video, data, size, zoom=1)
    _measure_process(
        ["-m", "uw_d2.cli", "predict", "urpc", str(data), "-o", str(output), "--format=labelme"]
    )
    return {"data": data, "video": video, "predictions": output / "labelme"}


def _measure_process(arguments: list[str]) -> str:
    """Run Python with ``arguments``, and return its wall time and peak RSS as a table cell."""
    # Without a small intermediate process, the peak RSS would include this process's memory.
    launcher = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    command = [sys.executable, "-S", "-c", launcher, sys.executable, *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise UserError(f"{' '.join(arguments)} failed:\n{process.stderr}")
    kilobytes = int(process.stdout) / (1024 if sys.platform == "darwin" else 1)
    return f"{time.perf_counter() - start:.2f} s, {kilobytes / 1024:.0f} MB"


def _time_predict_command(model: Path, source: Path) -> float:
    with tempfile.TemporaryDirectory() as output:
        start = time.perf_counter()
        command = [sys.executable, "-m", "uw_d2.cli", "predict", model, source, "-o", output]
        subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start
