"""A SIGINT to the ranks alone, which a script may catch. What comes later takes its place."""

from signal import SIGINT, SIGTERM

from ..._protocol import messages as m
from ..._protocol.sightings import Sighting
from ..._system.signals import STOPS
from ..actions import Result, Tell
from ..blame import SAME_SIGNAL, is_own_error
from ..events import Event, Exited, Said
from ..outcome import Cause
from ..state import RankState, State


def before(world: State, event: Event, now: float) -> Result:
    match event:
        case Said(index, m.Heard(signum)) if _would_stop(world.ranks[index], signum):
            cause = Cause("signal", world.monotonic(now), signum=signum, rank=world.number(index))
            return forget(world, now, cause)
        case Said(_, m.Unwinding(failure) | m.Ended(failure)) if is_own_error(failure):
            return forget(world, now)
        case Exited(_, death) if death.crash:
            return forget(world, now)
    return world, ()


def _would_stop(rank: RankState, signum: int) -> bool:
    return signum in STOPS and signum not in rank.handlers and not rank.debugging


def forget(world: State, at: float, signal: Cause | None = None) -> Result:
    """The world stays in a stop, which counts from `at`."""
    stop, heard = world.stop, [each for rank in world.ranks for each in rank.heard]
    if not stop or stop.binds or {stop.signum, *(signum for signum, _ in heard)} != {SIGINT}:
        return world, ()
    copies_until = max([stop.at, *(when for _, when in heard)]) + SAME_SIGNAL
    if at <= copies_until:
        return world, ()
    ranks = tuple(rank if rank.ended else rank._replace(signalled_at=None) for rank in world.ranks)
    if any(not rank.alive and (rank.failed or rank.cooperates) for rank in ranks):
        return world._replace(ranks=ranks), ()  # it has ended one, and the rest follows from that
    ranks = tuple(rank if rank.ended else _unreached(rank, at) for rank in ranks)
    causes = tuple(each for each in world.causes if each.kind != "signal")
    if signal and signal.signum:
        stop, causes = stop._replace(reason="signal", signum=signal.signum), (*causes, signal)
    else:
        stop = stop._replace(reason="failure", signum=SIGTERM)
    # Ranks that it has found out of step stay so. Others must be compared again.
    level = world.level if world.level.are_apart or world.level.shifted else m.Level()
    news = level, m.Outlived(world.monotonic(copies_until))
    told = (Tell(index, each) for index, rank in enumerate(ranks) if rank.answers for each in news)
    world = world._replace(stop=stop._replace(at=at), causes=causes, ranks=ranks, level=level)
    return world, tuple(told)


def _unreached(rank: RankState, at: float) -> RankState:
    """Its position holds until it makes another collective."""
    position, made = rank.position, (rank.progress.sighting or Sighting()).counts
    if position and any(made.get(key, count) > count for key, count in position.counts.items()):
        position = None
    rank = rank._replace(position=position, position_at=at)
    return rank._replace(taken=False, handled_at=None, reached_at=None, found=None)
