"""How a COCO-trained DETR or D-FINE is fine-tuned on a small set. This needs no TensorFlow."""

from typing import Any

from hvd_detect.config.model_schema import ModelConfig
from hvd_detect.models.backbones.specs import DFineRecipe, backbone_of

_SHARED = {
    "optimizer.type": "adamw",
    "optimizer.reference_batch": 8,
    "optimizer.scaling": "sqrt",
    "optimizer.clip_norm": 0.1,
}
# D-FINE-N has the backbone of S under a narrower decoder, and so its own rates. Like those in
# the backbones' specs, they are the peaks of D-FINE-seg's schedule: twice what its config says.
_DFINE_N = DFineRecipe(learning_rate=1.6e-3, backbone_learning_rate=1.6e-3)


def detr_recipe() -> dict[str, Any]:
    """The settings with which a COCO-trained DETR is fine-tuned."""
    return _SHARED | {
        "optimizer.learning_rate": 1e-4,
        "optimizer.rate_factors.backbone": 0.1,
        "optimizer.decay": "linear",
        "model.detr.dropout": 0.0,
        "train.epochs": 12.0,
        "train.batch_per_rank": 4,
    }


def dfine_recipe(config: ModelConfig) -> dict[str, Any]:
    """The settings with which a COCO-trained D-FINE of this size is fine-tuned."""
    recipe = _DFINE_N if config.dfine.width < 256 else backbone_of(config).dfine_recipe
    assert recipe, "every published D-FINE's backbone has a recipe"
    backbone_factor = recipe.backbone_learning_rate / recipe.learning_rate
    is_frozen = recipe.freezes_norm
    return _SHARED | {
        "optimizer.learning_rate": recipe.learning_rate,
        "optimizer.rate_factors.backbone": round(backbone_factor, 4),
        "optimizer.ema_decay": 0.9998,
        # Those rates are for a batch norm that learns.
        "model.norm": "frozen" if is_frozen else "ghost",
        "model.dfine.norm": "ghost" if is_frozen else "auto",
        "model.frozen_stages": 1 if is_frozen else 0,
        "data.augment.mosaic": 0.8,
        "data.augment.heavy_until": 0.9,
        "data.augment.scale": (0.75, 1.25),
        "data.augment.colour": 0.2,
        "train.epochs": 50.0,
        "train.batch_per_rank": 8,
    }
