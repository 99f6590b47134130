"""Metadata is in pyproject.toml. This only maps configs/ into the package."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["uw_d2", "uw_d2.*"]), "uw_d2.configs"],
    package_dir={"uw_d2.configs": "configs"},
    package_data={
        "uw_d2": ["py.typed", "shipped/*.onnx"],
        "uw_d2.configs": ["*.yaml"],
        "uw_d2.review": ["static/*"],
        "uw_d2.survey": ["*.jinja"],
        "uw_d2.enhance": ["*.npz"],
    },
)
