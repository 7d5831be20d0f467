"""Fetch weights into the cache, for nodes without internet:

  python -m hvd_detect.download pretrained:detr_r50
  python -m hvd_detect.download auto_small

Run it where there is internet, as a user whose ~/.cache the nodes see.
"""

from pathlib import Path

from hvd_detect.cli.command import Parser, run_command
from hvd_detect.cli.entry import request_for
from hvd_detect.config.loading import Settings, make_config, shipped_names
from hvd_detect.system import console


def parser() -> Parser:
    arguments = Parser("download", __doc__)
    arguments.add_argument(
        "name",
        metavar="NAME|CONFIG",
        help="a pretrained detector, a backbone on Hugging Face, or a config whose weights to "
        "fetch",
    )
    arguments.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="settings that override the config's, as train takes them",
    )
    return arguments


def main() -> None:
    arguments = parser().parse_intermixed_args()
    from hvd_detect.weights.downloads import is_hub_name
    from hvd_detect.weights.pretrained.catalogue import PREFIX

    name = arguments.name
    is_config = Path(name).expanduser().is_file() or name.endswith((".yaml", ".yml", ".config"))
    if is_config or name in shipped_names():
        request = request_for(name, data=None, val=None, output=None, overrides=arguments.overrides)
        _fetch_for(request.settings)
    elif is_hub_name(name):
        _fetch_for({"model.weights": name})
    else:
        _fetch_for({"model.init_from": PREFIX + name.removeprefix(PREFIX)})


def _fetch_for(settings: Settings) -> None:
    """Fetches the first weights that a run with these settings could start from."""
    from hvd_detect.system.quiet_tensorflow import tensorflow

    tensorflow()
    from hvd_detect.models.registry import resolve_model, spec_of
    from hvd_detect.training.planning.fine_tuning import AUTO_WEIGHTS, chooses_weights
    from hvd_detect.weights.downloads import from_hub, is_hub_name
    from hvd_detect.weights.keras import load_original
    from hvd_detect.weights.pretrained.catalogue import PREFIX, fetch
    from hvd_detect.weights.pytorch import HUB_FILE

    model = resolve_model(make_config(settings).model)
    if chooses_weights(settings):
        # The data decides among these, and there is no data here.
        names = [PREFIX + name for name in AUTO_WEIGHTS]
    else:
        names = [model.init_from or model.weights]
    for name in names:
        if name.startswith(PREFIX):
            console.say(f"{name}: {fetch(name)}")
        elif name == "imagenet" and not model.init_from:
            load_original(model, spec_of(model).backbone_use(model))
            console.say(f"{model.backbone}: in Keras's cache")
        elif is_hub_name(name) and not (model.init_from or Path(name).exists()):
            console.say(f"{name}: {from_hub(name, HUB_FILE, name)}")
        else:
            console.say(f"nothing to fetch: the first weights are {name}")


if __name__ == "__main__":
    run_command(main)
