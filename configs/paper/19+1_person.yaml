# The paper's Table 3, with person last.
_BASE_: 19+1.yaml
ILOD:
  PROTOCOL:
    CLASSES: [aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow,
      diningtable, dog, horse, motorbike, pottedplant, sheep, sofa, train, tvmonitor, person]
  INCREMENT:
    MAX_ITER: 40000
