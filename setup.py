from setuptools import find_packages, setup

TENSORFLOW = ">=2.22,<2.23"
EXPORT = ["ai-edge-litert", "onnx", "onnxruntime", "tf2onnx>=1.17"]
LINT = ["import-linter", "mypy", "ruff", "types-PyYAML", "types-requests"]
TEST = ["hypothesis", "jsonschema", "pytest", "pytest-xdist", "scipy"]
TEST += ["mlflow>=3", "openvino", "selenium", "wandb>=0.20"]

setup(
    name="hvd_detect",
    description="Train object detectors on many GPUs and machines with Horovod",
    python_requires=">=3.11",
    packages=[*find_packages(include=["hvd_detect*"]), "hvd_detect.configs"],
    package_dir={"hvd_detect.configs": "configs"},
    package_data={
        "hvd_detect.configs": ["*.yaml"],
        "hvd_detect.evaluation": ["*.html", "*.js"],
        "hvd_detect.horovod_build": ["*.cmake", "*.cc"],
        "hvd_detect.legacy": ["*.textproto"],
        "hvd_detect.serving": ["*.html"],
    },
    install_requires=[
        f"tensorflow{TENSORFLOW}",
        "av>=14.1",
        "defusedxml",
        "filelock",
        "google-crc32c",
        "huggingface_hub>=1.10",
        "jinja2",
        "matplotlib>=3.7",
        "ml_dtypes",
        "mpi4py>=4.1",
        "numpy>=2",
        "pillow>=11.3",
        "platformdirs",
        "protobuf",
        "psutil",
        "pycocotools>=2.0.8",
        "python-rapidjson",
        "PyYAML>=6",
        "requests",
        "safetensors>=0.8",
        "tensorboard",
        "tqdm",
        # What build_horovod compiles with.
        "cmake",
        "packaging",
        "pip",
        "setuptools",
        "wheel",
    ],
    extras_require={
        # pip cannot build this by itself: python -m hvd_detect.build_horovod does.
        "horovod": ["horovod[tensorflow]==0.28.1"],
        "cuda": [f"tensorflow[and-cuda]{TENSORFLOW}"],
        "export": EXPORT,
        "mlflow": ["mlflow-skinny>=3"],
        "wandb": ["wandb>=0.20"],
        "test": [*EXPORT, *LINT, *TEST],
    },
)
