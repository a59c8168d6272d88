# Detectron2 and what is compiled with it. `make env` adds the rest, from setup.py.
name: ilod
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10,<3
  - torchvision>=0.25,<1
  - py-opencv>=4.10,<5
  - pip
