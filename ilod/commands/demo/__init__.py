"""The demonstration: scenes drawn on the spot, and a protocol run on them."""
