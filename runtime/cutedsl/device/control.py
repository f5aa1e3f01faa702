"""Loops and branches on tiles, for plain Python functions, whose source CuteDSL does not rewrite."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass._mlir.dialects import scf

from .lanes import Lane, ir
from .tiles import Tile

Tiles = Sequence[Tile]


def _lanes_of(tiles: Tiles) -> list[Lane]:
    return [lane for each in tiles for lane in each.lanes]


def _like(tiles: Tiles, lanes: Sequence[Lane]) -> list[Tile]:
    rest = iter(lanes)
    return [Tile([next(rest) for _ in range(len(each.lanes))], each.dtype, each.shape) for each in tiles]


def branch(
    condition: Tile, then: Callable[[], Tiles | None], otherwise: Callable[[], Tiles | None] = tuple
) -> list[Tile]:
    """What either function gives. The types of that are known only once it has run, so it runs in a stand-in."""
    stand_in: Any = scf.IfOp(condition.lanes[0], [])
    with ir.InsertionPoint(stand_in.then_block):
        results = then() or ()
        lanes = _lanes_of(results)
        scf.YieldOp([])
    op: Any = scf.IfOp(condition.lanes[0], [lane.type for lane in lanes])
    with ir.InsertionPoint(op.then_block):
        place = scf.YieldOp(lanes)
    for inner in list(stand_in.then_block.operations)[:-1]:
        inner.move_before(place)
    with ir.InsertionPoint(op.regions[1].blocks.append()):
        scf.YieldOp(_lanes_of(otherwise() or ()))
    return _like(results, op.results)


def loop(goes_on: Callable[..., Tile], body: Callable[..., Tiles], *carried: Tile) -> list[Tile]:
    """While `goes_on(*carried)`, the carried tiles become `body(*carried)`."""
    lanes = _lanes_of(carried)
    types = [lane.type for lane in lanes]
    op: Any = scf.WhileOp(types, lanes)
    test, turn = op.before.blocks.append(*types), op.after.blocks.append(*types)
    with ir.InsertionPoint(test):
        scf.ConditionOp(goes_on(*_like(carried, test.arguments)).lanes[0], list(test.arguments))
    with ir.InsertionPoint(turn):
        scf.YieldOp(_lanes_of(body(*_like(carried, turn.arguments))))
    return _like(carried, op.results)
