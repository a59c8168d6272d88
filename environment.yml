name: ilod
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6
  - pytorch>=2.10,<3
  - torchvision>=0.25
  - py-opencv>=4.10
  - pip
