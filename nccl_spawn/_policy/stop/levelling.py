"""Tells the ranks whether the stop has found them on the same side of their optimizers' updates."""

from ..._protocol.messages import Level
from .. import other_nodes
from ..actions import Result, Tell
from ..state import State
from . import peers


def tell(state: State, now: float) -> Result:
    if not state.stop or state.has_told_level or state.phase != "running":
        return state, ()
    everyone = peers.of_job(state, now, bool(other_nodes.losses(state)))
    if any(each.updates is None and not each.gone for each in everyone):
        return state, ()
    counts = {each.updates for each in everyone if each.updates}
    # Ranks that are further apart did not come there by the signal.
    is_apart = any(
        {n - 1, n + 1} & other for own in counts for other in counts for n in own - other
    )
    told = (Tell(i, Level(not is_apart)) for i, rank in enumerate(state.ranks) if rank.answers)
    return state._replace(has_told_level=True), tuple(told)
