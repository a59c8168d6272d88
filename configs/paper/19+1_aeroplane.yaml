# The paper's Table 3, with aeroplane last.
_BASE_: 19+1.yaml
ILOD:
  PROTOCOL:
    CLASSES: [bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable,
      dog, horse, motorbike, person, pottedplant, sheep, sofa, train, tvmonitor, aeroplane]
