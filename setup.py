"""Finds the packages, which setup.cfg cannot do for top-level folders that install inside caffe_compat."""

from setuptools import find_namespace_packages, setup

found = find_namespace_packages(include=["caffe_compat*", "converters*", "prototxt*", "weights*"])
setup(packages=sorted({name if name.startswith("caffe_compat") else f"caffe_compat.{name}" for name in found}))
