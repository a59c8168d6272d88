# Classes in the order of their category ids, as later papers have them.
_BASE_: 75+1x5.yaml
ILOD:
  PROTOCOL:
    ORDER: id
