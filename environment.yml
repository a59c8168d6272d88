# Detectron2 and what is compiled with it. `make env` adds the rest, from setup.py.
name: ilod
channels:
  - conda-forge
  - nodefaults
dependencies:
  # Detectron2 is built for no later Python with this PyTorch, and cannot be imported with 2.16.
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10,<2.16
  - torchvision>=0.25,<1
  - py-opencv>=4.10,<6
  - pip
