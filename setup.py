from setuptools import find_packages, setup

# Each floor is tested (docs/install.md). An upper bound marks a package whose internals we use.
TENSORFLOW = ">=2.22,<2.23"
EXPORT = [
    "ai-edge-litert>=2.1,<2.5",  # its FlatBuffers schema and tools
    "flatbuffers>=26.12",
    "onnx>=1.18",
    "onnxruntime>=1.22",
    "tf2onnx>=1.17,<1.18",  # its handlers of ops
]
LINT = [
    "import-linter>=2.18",
    "mypy>=2.5",
    "ruff>=0.17",
    "types-PyYAML>=6.0.12",
    "types-requests>=2.32",
]
TEST = [
    "grimp>=3.9",
    "hf_xet>=1.4.3,<2",  # its local store
    "hypothesis>=6.179",
    "ipykernel>=7.4",
    "jsonschema>=4.20",
    "mlflow>=3",
    "nbclient>=0.11",
    "openvino>=2025.1",
    "pytest>=8.2",
    "pytest-xdist>=3.8",
    "selenium>=4.25",
    "supervision>=0.34",
    "tifffile>=2026.3",
    "trackers>=2.6",
    "wandb>=0.20",
]

setup(
    name="hvd_detect",
    description="Train object detectors on many GPUs and machines with Horovod",
    python_requires=">=3.11",
    packages=[*find_packages(include=["hvd_detect*"]), "hvd_detect.configs"],
    entry_points={"console_scripts": ["hvd_detect = hvd_detect.__main__:script"]},
    package_dir={"hvd_detect.configs": "configs"},
    package_data={
        "hvd_detect.configs": ["*.yaml"],
        "hvd_detect.evaluation.report": ["*.html", "*.js"],
        "hvd_detect.horovod_build": ["*.cmake", "*.cc"],
        "hvd_detect.od_api": ["*.textproto"],
        "hvd_detect.diagnostics": ["*.html"],
        "hvd_detect.system": ["*.html"],
        "hvd_detect.tuning": ["*.html"],
    },
    install_requires=[
        f"tensorflow{TENSORFLOW}",
        "absl-py>=2.1",
        "av>=17.1",
        "defusedxml>=0.7.1",
        "filelock>=3.13",
        "google-crc32c>=1.5",
        "huggingface_hub>=1.10",
        "imagecodecs>=2026.3.6",
        "jinja2>=3.1",
        "keras>=3.16,<3.17",  # a model's graph of calls; before 3.16, it hides `training=`
        "matplotlib>=3.8.4",
        "ml_dtypes>=0.5.1",
        "mpi4py>=4.1",
        "numpy>=2,<2.6",  # TensorFlow 2.22 fails to import with 2.6
        "pillow>=11.3",
        "platformdirs>=4",
        "protobuf>=6.31.1",
        "psutil>=5.9.4",
        "pycocotools>=2.0.8",
        "python-rapidjson>=1.16",
        "PyYAML>=6",
        "requests>=2.32.2",
        "safetensors>=0.8",
        "scipy>=1.17",
        "tabulate>=0.9",
        "tenacity>=8.2",
        "tensorboard>=2.20,<2.23",  # its protocol buffers and its writer of records
        "tqdm>=4.66",
        "urllib3>=2.0.2",  # earlier ones take a transfer that broke off for a whole one
        # What build_horovod compiles with.
        "cmake>=3.25",
        "packaging>=23",
        "pip>=23",
        "setuptools>=65.5",
        "wheel>=0.42",
    ],
    extras_require={
        # pip cannot build this by itself: python -m hvd_detect.build_horovod does.
        "horovod": ["horovod[tensorflow]==0.28.1"],
        "cuda": [f"tensorflow[and-cuda]{TENSORFLOW}"],
        "export": EXPORT,
        "mlflow": ["mlflow-skinny>=3"],
        "supervision": ["supervision>=0.34"],
        "wandb": ["wandb>=0.20"],
        "test": [*EXPORT, *LINT, *TEST],
    },
)
