"""A detector on a frozen vision transformer. Importing this package registers its parts."""

from .backbone import FrozenViT
from .heads import LinearRPNHead, WhatWhereHead, WhatWhereROIHeads

__all__ = ["FrozenViT", "LinearRPNHead", "WhatWhereHead", "WhatWhereROIHeads"]
