"""The passes that keep the writes of a scatter from queueing up at a few places of its target.

1. `choose-scatter` names a strategy for each, from the estimates in `costs`.
2. `partition-scatter` spreads writes over copies of the target.
3. `lower-scatter` spells out the other strategies as sorts, scans and scatters that a kernel can do directly.

Each strategy is right for any indices. All of them work on the form in `writes`: a key and a row of values per write.
"""

from .choose import ChooseScatter
from .lower import LowerScatter
from .partition import PartitionScatter

__all__ = ["ChooseScatter", "LowerScatter", "PartitionScatter"]
