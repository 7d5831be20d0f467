import numpy as np
import pytest
from PIL import Image

from tests.launching import LEARN, tiny_request
from tests.sample_data import write_image

ONE_STAGE = [x for x in LEARN if "mask_rcnn" not in x] + ["model.type=ssd", "model.ssd.form=fpn"]
ONE_STAGE += ["model.norm=ghost", "model.ssd.convolutions=1", "train.eval_every=400"]
ONE_STAGE += ["model.ssd.score_by_iou=true", "optimizer.ema_decay=0.9", "train.steps=400"]


@pytest.fixture(scope="session")
def ssd(shared_folder, dataset, world):
    from hvd_detect.training.job import train  # imports TensorFlow, so it follows the world

    return shared_folder("ssd", lambda x: train(tiny_request(dataset, x, *ONE_STAGE), world))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Of sizes that no run has seen, each with one cat. Its box, by the file's path."""
    folder = tmp_path_factory.mktemp("photos")
    boxes = {
        folder / "wide.png": ((150, 256), [140, 30, 220, 110]),
        folder / "inner" / "tall.png": ((321, 230), [20, 190, 120, 290]),
        folder / "inner" / "wide.jpg": ((480, 640), [60, 200, 260, 400]),
    }
    for path, (size, box) in boxes.items():
        write_image(path, size, [("cat", box)])
    exif, turned = Image.Exif(), folder / "inner" / "wide.jpg"
    exif[0x0112] = 6
    Image.fromarray(np.rot90(np.asarray(Image.open(turned)))).save(turned, exif=exif, quality=95)
    return {path: box for path, (_, box) in boxes.items()}
