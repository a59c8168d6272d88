# Blood cells (github.com/Shenggan/BCCD_Dataset): platelets and red cells, then white cells.
_BASE_: ../recipes/small.yaml
ILOD:
  PROTOCOL:
    DATASET: bccd
    INCREMENTS: [2, 1]
