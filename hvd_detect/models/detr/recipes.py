"""How a COCO-trained DETR or D-FINE is fine-tuned on a small set. This needs no TensorFlow."""

from typing import Any

from hvd_detect.config.model_schema import ModelConfig

_SHARED = {
    "optimizer.type": "adamw",
    "optimizer.reference_batch": 8,
    "optimizer.scaling": "sqrt",
    "optimizer.clip_norm": 0.1,
}
# The peak rate, and the backbone's, as in D-FINE-seg. Its one-cycle schedule peaks at twice the
# rates in its config, and for N, S and M gives the backbone the same peak as the rest.
# N is S's backbone with a narrower decoder.
_DFINE_N = 1.6e-3, 1.6e-3
_DFINE_RATES = {
    "hgnet_v2_b0": (5e-4, 5e-4),
    "hgnet_v2_b2": (3e-4, 3e-4),
    "hgnet_v2_b4": (3.2e-4, 2e-5),
    "hgnet_v2_b5": (4e-4, 4e-6),
}
_WITH_FROZEN_NORM = ("hgnet_v2_b4", "hgnet_v2_b5")


def detr_recipe() -> dict[str, Any]:
    return _SHARED | {
        "optimizer.learning_rate": 1e-4,
        "optimizer.rate_factors.backbone": 0.1,
        "optimizer.decay": "linear",
        "model.detr.dropout": 0.0,
        "train.epochs": 12.0,
        "train.batch_per_rank": 4,
    }


def dfine_recipe(config: ModelConfig) -> dict[str, Any]:
    is_narrow = config.dfine.width < 256
    rate, backbone_rate = _DFINE_N if is_narrow else _DFINE_RATES[config.backbone]
    is_frozen = config.backbone in _WITH_FROZEN_NORM
    return _SHARED | {
        "optimizer.learning_rate": rate,
        "optimizer.rate_factors.backbone": round(backbone_rate / rate, 4),
        "optimizer.ema_decay": 0.9998,
        # Those rates are for a batch norm that learns.
        "model.norm": "frozen" if is_frozen else "ghost",
        "model.dfine.norm": "ghost" if is_frozen else "auto",
        "model.frozen_stages": int(is_frozen),
        "data.augment.mosaic": 0.8,
        "data.augment.heavy_until": 0.9,
        "data.augment.scale": (0.75, 1.25),
        "data.augment.colour": 0.2,
        "train.epochs": 50.0,
        "train.batch_per_rank": 8,
    }
