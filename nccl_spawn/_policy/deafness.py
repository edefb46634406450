"""Whether a rank is late to take the stop's signal."""

from .._system.signals import STOPS
from .state import RankState, State


def _handles(rank: RankState, signum: int) -> bool:
    """A signal that we sent and never heard arrive went to native code: a handler, or sigwait."""
    unheard = rank.ready and rank.audible and signum in rank.expected
    return unheard or signum in rank.handlers | rank.handled or signum not in STOPS


def is_deaf(state: State, rank: RankState) -> bool:
    """Whether it has not taken the stop's signal, and has no good reason."""
    listens = rank.taken or rank.ended or rank.cooperates or rank.teardown or rank.progress.saving
    return state.stop is not None and not listens and not _handles(rank, state.stop.signum)
