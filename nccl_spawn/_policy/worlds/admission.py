"""Whether a process that is about to make a group is a rank, and of which world."""

from ..._protocol.messages import Ended, Knock, Watch, Whole
from ..actions import Action, Admit, InWorld, Refuse, Result, Tell
from ..events import Knocked
from ..state import Death, NodeView, RankState, State

# What a rank has told us of its process, as against its groups.
_KEPT = ("ready", "cooperates", "handlers", "audible", "child", "in_childs_group")


def on_knock(state: State, knocked: Knocked, now: float) -> Result:
    knock, pid = knocked.knock, knocked.pid
    before = _place_of(state, pid)
    is_private = knock.size < 2 and not knock.is_given
    if state.phase != "running" or is_private or (before and state.stop):
        return state, (Refuse(pid),)
    is_own = not state.rules.wraps and (knock.size, knock.seat) == (
        state.size,
        state.number(knock.child),
    )
    key = "" if is_own else knock.rendezvous
    number, index = _free_seat(state, key, knock)
    if _is_below_a_rank(state, knocked, number):
        return state, (Refuse(pid),)
    is_in_group = any(child.pid == knocked.group for child in state.children[knock.child :][:1])
    rank = RankState(pid, knock.child, knock.seat, is_in_group)
    if before:
        state, rank = _move(state, *before, rank, now)
    world = state.worlds.get(number) or _new_world(state, key, knock.size, now)
    world = world.with_rank(index, rank)._replace(is_tested=knocked.is_tested)
    told: list[Action] = [Tell(index, Watch())] * bool(world.stop)
    if len(world.ranks) == world.size:
        told += (Tell(i, Whole()) for i, each in enumerate(world.ranks) if each.alive)
    state = state.with_world(number, world)._replace(worlds_made=max(number, state.worlds_made))
    admit = Admit(
        pid, number, index, knock.seat, knock.size, is_whole=is_own and bool(state.others)
    )
    return state, (admit, *(InWorld(number, each) for each in told))


def _place_of(state: State, pid: int) -> tuple[int, int] | None:
    """Where it is a rank already. After an exec it is mute, and begins anew."""
    for number, world in state.worlds.items():
        for index, rank in enumerate(world.ranks):
            if rank.pid == pid and rank.alive and not rank.mute:
                return number, index
    return None


def _free_seat(state: State, key: str, knock: Knock) -> tuple[int, int]:
    """A seat that is taken is of an earlier group. One that died on its way in has left it free."""
    for number, world in state.worlds.items():
        if (world.key, world.size, world.phase) == (key, knock.size, "running"):
            seats = [rank.seat for rank in world.ranks]
            if knock.seat not in seats:
                return number, len(seats)
            holder = world.ranks[index := seats.index(knock.seat)]
            if not (holder.alive or holder.joined):
                return number, index
    return state.worlds_made + 1, 0


def _is_below_a_rank(state: State, knocked: Knocked, number: int) -> bool:
    """Then its group is that rank's own affair, as is that of async_save's process."""
    others = (state, *(world for n, world in state.worlds.items() if n != number))
    in_groups = (r for each in others for r in each.ranks if r.answers and r.joined and not r.left)
    return any(rank.pid in knocked.ancestors for rank in in_groups)


def _move(
    state: State, number: int, index: int, new: RankState, now: float
) -> tuple[State, RankState]:
    """To its earlier world it has finished."""
    old = state.worlds[number].ranks[index]
    gone = old._replace(ended=Ended(), death=Death(0), died_at=state.monotonic(now))
    state = state.with_world(number, state.worlds[number].with_rank(index, gone))
    return state, new._replace(**{name: getattr(old, name) for name in _KEPT})


def _new_world(state: State, key: str, size: int, now: float) -> State:
    """The job's own world is that of the variables that we have set, and spans its nodes."""
    rules = state.rules._replace(
        nprocs=0, is_world=True, wraps=False, signals_groups=True, needs_results=False
    )
    rules = rules._replace(is_wrapped=state.rules.wraps)
    world = State(rules, state.started, state.frozen, state.restarts, "running", now, key=key)
    world = world._replace(first_rank=0, size=size)
    if key:
        return world
    earlier = (w for w in state.worlds.values() if not w.key)
    made = (w.generation + any(rank.joined for rank in w.ranks) for w in earlier)
    others = dict.fromkeys(state.others, NodeView())
    return world._replace(
        node=state.node, others=others, generation=max(made, default=0), speaker=state.speaker
    )
