import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "ilod/__init__.py").read_text("utf-8"))[0]
EXPORT = ["onnx>=1.17,<2", "onnxruntime>=1.20,<2"]

setup(
    name="ilod",
    version=VERSION,
    description="Teach a Detectron2 detector new classes without forgetting the old ones",
    long_description=(HERE / "README.md").read_text("utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.12",
    packages=find_packages(include=["ilod", "ilod.*"]),
    package_data={"ilod": ["configs/**/*.yaml", "report/templates/*"]},
    entry_points={"console_scripts": ["ilod = ilod.cli.main:main"]},
    # Detectron2 is not on PyPI, and it brings the PyTorch and torchvision that it was built for.
    install_requires=[
        "filelock>=3.13,<5",
        "huggingface_hub>=0.30,<3",
        "imagehash>=5,<6",
        "jinja2>=3.1,<4",
        "matplotlib>=3.8,<4",
        "numpy>=1.26,<3",
        "pillow>=11.3,<14",
        "pycocotools>=2.0.7,<3",
        "pydantic>=2.5,<3",
        "pyyaml>=6,<7",
        "rich>=13,<16",
        "safetensors>=0.4,<1",
        "scipy>=1.11,<2",
        "setuptools>=77,<82",  # Detectron2's model zoo imports pkg_resources, which 82 removed.
        "timm>=1.0.15,<2",
    ],
    extras_require={
        "export": EXPORT,
        "dev": [
            *EXPORT,
            "hypothesis>=6.100,<7",
            "import-linter>=2.3,<3",
            "mypy>=2.5,<2.6",
            "pytest>=9,<10",
            "pytest-xdist>=3.5,<4",
            "ruff>=0.17,<0.18",
            "triton>=3.6,<4; sys_platform == 'linux'",
            "types-PyYAML",
        ],
    },
)
