"""Tells the ranks whether the stop has found them at the same place in their work."""

from itertools import permutations

from ..._protocol.groups import UNCOUNTED, Groups
from ..._protocol.messages import Level, Position
from .. import other_nodes
from ..actions import Result, Tell
from ..state import State
from . import peers


def tell(state: State, now: float) -> Result:
    if not state.stop or state.level.is_final or state.phase != "running":
        return state, ()
    everyone = peers.of_job(state, now, bool(other_nodes.losses(state)))
    known = [each.position for each in everyone if each.position]
    level = Level(
        _are_an_update_apart(known),
        _shifted(known),
        all(each.gone or each.position for each in everyone),
        all(each.gone or (each.position and each.position.is_final) for each in everyone),
    )
    if level == state.level:
        return state, ()
    told = (Tell(index, level) for index, rank in enumerate(state.ranks) if rank.answers)
    return state._replace(level=level), tuple(told)


def _are_an_update_apart(positions: list[Position]) -> bool:
    """One has made an update since the last that they made together."""
    kinds = {each.updates for each in positions}
    return any(
        ahead.changes > each.changes if ahead.last == each.last else ahead.before == each.last
        for own, other in permutations(kinds, 2)
        for ahead in own - other
        for each in other - own
    )


def _shifted(positions: list[Position]) -> Groups:
    """Where a rank has left its work with a collective unmade, its next will be taken for that."""
    most = {key: 0 for each in positions for key in each.counts}
    for each in positions:
        most |= {key: count for key, count in each.counts.items() if count > most[key]}
    final = (pair for each in positions if each.is_final for pair in each.counts.items())
    return frozenset(key for key, count in final if UNCOUNTED < count < most[key])
