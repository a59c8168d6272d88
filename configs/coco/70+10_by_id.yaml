# Classes in the order of their category ids, as later papers have them.
_BASE_: 70+10.yaml
ILOD:
  PROTOCOL:
    ORDER: id
