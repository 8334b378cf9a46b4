"""Shows recognition plain operators in place of some that it cannot follow: a Loop, say, as its unrolled body."""

from mhc_graph_ops.fusion.stand_ins.showing import showing_stand_ins

__all__ = ["showing_stand_ins"]
