"""A SIGINT to the ranks alone, which a script may catch.

The stop that it begins ends when the ranks have gone on. Until then, a later signal or failure
takes its place.
"""

from signal import SIGINT, SIGTERM

from ..._protocol import messages as m
from ..._protocol.sightings import Sighting
from ..._system.signals import STOPS
from ..actions import Result, Tell
from ..blame import SAME_SIGNAL, is_own_error
from ..events import Event, Exited, Said
from ..outcome import Cause
from ..state import RankState, State
from ..stop import stops


def _copies_until(world: State) -> float:
    """Until when a SIGINT is the one that has begun the stop. For ever, in any other stop."""
    stop = world.stop
    heard = [each for rank in world.ranks for each in rank.heard if each[0] in STOPS]
    if not stop or stop.binds or {stop.signum, *(signum for signum, _ in heard)} != {SIGINT}:
        return float("inf")
    return max([stop.at, *(when for _, when in heard)]) + SAME_SIGNAL


def _has_had_it(world: State, rank: RankState) -> bool:
    assert world.stop is not None
    return dict(rank.heard).get(SIGINT, float("-inf")) >= world.stop.at - SAME_SIGNAL


def may_end(world: State) -> bool:
    """Whether the stop may. If not, should_stop() is to turn true."""
    if world.phase != "running" or _copies_until(world) == float("inf"):
        return False
    counts = {world.steps, *(view.steps for view in world.others.values())}
    return counts == {None} and not any(_obeys(world, rank) for rank in world.ranks)


def _obeys(world: State, rank: RankState) -> bool:
    is_for_should_stop = rank.cooperates and _has_had_it(world, rank) and rank.reached_at is None
    return bool(is_for_should_stop or rank.ended or not rank.alive)


def has_gone_on(world: State, now: float) -> bool:
    """Whether this node's ranks have, and no save of theirs needs a guard any more."""
    is_past = may_end(world) and now > _copies_until(world)
    return is_past and all(_has_gone_on(world, rank) for rank in world.ranks)


def _has_gone_on(world: State, rank: RankState) -> bool:
    is_freed = rank.cut or rank.cut_off or rank.wants_abort or rank.abort_at
    if is_freed or rank.left or rank.teardown or rank.unwinding or not rank.answers:
        return False
    if rank.caught is None:
        return not _has_had_it(world, rank)
    is_compared = world.level.is_final or _position(rank) is None
    return rank.caught.has_trained_on or (is_compared and not _is_out_of_step(world))


def _is_out_of_step(world: State) -> bool:
    return world.level.are_apart or bool(world.level.shifted)


def end_the_stop(world: State, now: float) -> Result:
    """Nodes do so one by one. If one has had new cause meanwhile, its stop is a new one for all."""
    ended = max((view.stops_ended for view in world.others.values()), default=0)
    is_due = ended > world.stops_ended or all(view.has_gone_on for view in world.others.values())
    if not (is_due and has_gone_on(world, now)):
        return world._replace(stops_ended=max(ended, world.stops_ended)), ()
    news = m.Outlived(world.monotonic(_copies_until(world)), ends_the_stop=True)
    ranks = tuple(
        _unreached(rank, now)._replace(position=None, signalled_at=None, is_steady=False)
        for rank in world.ranks
    )
    world = world._replace(stop=None, causes=_without_signals(world), ranks=ranks, level=m.Level())
    world = world._replace(stops_ended=max(ended, world.stops_ended + 1))
    return world, tuple(Tell(index, news) for index in range(len(ranks)))


def before(world: State, event: Event, now: float) -> Result:
    match event:
        case Said(index, m.Heard(signum)) if stops.is_stopped_by(world.ranks[index], signum):
            cause = Cause("signal", world.monotonic(now), signum=signum, rank=world.number(index))
            return forget(world, now, cause)
        case Said(_, m.Unwinding(failure) | m.Ended(failure)) if is_own_error(failure):
            return forget(world, now)
        case Exited(_, death) if death.crash:
            return forget(world, now)
    return world, ()


def forget(world: State, at: float, signal: Cause | None = None) -> Result:
    """The world stays in a stop, which counts from `at`."""
    stop, copies_until = world.stop, _copies_until(world)
    if not stop or at <= copies_until:
        return world, ()
    ranks = tuple(rank if rank.ended else rank._replace(signalled_at=None) for rank in world.ranks)
    if any(not rank.alive and (rank.failed or rank.cooperates) for rank in ranks):
        return world._replace(ranks=ranks), ()  # it has ended one, and the rest follows from that
    ranks = tuple(rank if rank.ended else _unreached(rank, at) for rank in ranks)
    causes = _without_signals(world)
    if signal and signal.signum:
        stop, causes = stop._replace(reason="signal", signum=signal.signum), (*causes, signal)
    else:
        stop = stop._replace(reason="failure", signum=SIGTERM)
    # Ranks that it has found out of step stay so. Others must be compared again.
    level = world.level if _is_out_of_step(world) else m.Level()
    news = level, m.Outlived(world.monotonic(copies_until))
    told = (Tell(index, each) for index, rank in enumerate(ranks) if rank.answers for each in news)
    world = world._replace(stop=stop._replace(at=at), causes=causes, ranks=ranks, level=level)
    return world, tuple(told)


def _without_signals(world: State) -> tuple[Cause, ...]:
    return tuple(each for each in world.causes if each.kind != "signal")


def _position(rank: RankState) -> m.Position | None:
    """It holds until the rank makes another collective."""
    position, made = rank.position, (rank.progress.sighting or Sighting()).counts
    if position and any(made.get(key, count) > count for key, count in position.counts.items()):
        return None
    return position


def _unreached(rank: RankState, at: float) -> RankState:
    rank = rank._replace(position=_position(rank), position_at=at, caught=None)
    return rank._replace(taken=False, handled_at=None, reached_at=None, found=None)
