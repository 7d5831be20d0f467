"""Times ONNX files side by side, for each image, on images that fill the last one's canvas.

python -m benchmarks.exports IMAGE_FOLDER default.onnx static.onnx [--threads 2]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

ROUNDS = 9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("files", nargs="+")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = arguments.threads, 3
    # Or one file's idle threads would take the cores from the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    sessions = [onnxruntime.InferenceSession(file, options) for file in arguments.files]
    count, height, width, _ = sessions[-1].get_inputs()[0].shape
    paths = sorted(x for x in arguments.images.rglob("*") if x.suffix in (".jpg", ".png"))[:count]
    images = np.stack([Image.open(x).convert("RGB").resize((width, height)) for x in paths])
    seconds = np.zeros((1 + ROUNDS, len(sessions)))
    for row in seconds:
        for column, session in enumerate(sessions):
            started = time.perf_counter()
            for batch in np.split(images, count // session.get_inputs()[0].shape[0]):
                session.run(None, {"input_tensor": batch})
            row[column] = (time.perf_counter() - started) / count
    for file, times in zip(arguments.files, seconds[1:].T, strict=True):
        ratio = np.median(seconds[1:, 0] / times)
        print(f"{file}: {1000 * np.median(times):.1f} ms, {ratio:.2f} times as fast as the first")


if __name__ == "__main__":
    main()
