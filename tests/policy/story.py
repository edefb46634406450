"""Plays a list of events to the policy, on a clock of our own, in the supervisor's place."""

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.outcome import Outcome, RankEnd
from nccl_spawn._policy.state import Death, NodeView, Rules, State
from nccl_spawn._policy.step import step
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.groups import GroupKey
from nccl_spawn._protocol.settings import Settings
from nccl_spawn._protocol.sightings import Operation, Sighting

STEP = 0.05
NCCL, GLOO = GroupKey("nccl", "0", 1, 2), GroupKey("gloo", "0", 1, 2)
BOOM = m.Failure(0, 1, "ValueError: boom", "Traceback\nValueError: boom\n")


class Story:
    """One attempt. Killed ranks do not exit unless an event says so, as in state D."""

    def __init__(
        self, events, seconds=40, nprocs=2, nodes=1, sweep=0, survivors=(), steps=0, **options
    ):
        self.silent = options.pop("silent", ())  # the ranks that do not answer an Announce
        self.starved = options.pop("starved", ())  # those that do not repeat their reports
        self.rest = options.pop("rest", {})  # other processes, each with the time of its end
        settings = {name: options.pop(name) for name in Settings._fields if name in options}
        self.state = State(Rules(Settings(**settings), nprocs, **options), 0)
        self.actions, self.swept_at, self.finish, self.finished_at = [], None, None, None
        self.states = []  # the state that came with each action
        placed = e.Placed(nodes=nodes, size=nodes * nprocs)
        launch = [e.Joining(True), placed, *map(e.Launched, range(nprocs))]
        pending = sorted([*((0, each) for each in launch), *events], key=lambda pair: pair[0])
        for tick in range(round(seconds / STEP)):
            now = round(tick * STEP, 2)
            due = [event for at, event in pending if at <= now]
            del pending[: len(due)]
            for event in [*self._repeated(now), *due, e.Tick()]:
                self._feed(event, now, steps)
            if self.finish:
                break
            if self.state.phase == "sweeping" and self.swept_at is None:
                self.swept_at = now
                pending.append((now + sweep, e.Cleared(survivors=survivors)))
                pending.sort(key=lambda pair: pair[0])

    def _repeated(self, now):
        """A watchdog goes on telling of a wait."""
        for index, rank in enumerate(self.state.ranks):
            if rank.waiting_since is not None and index not in self.starved:
                times = rank.waiting_since, rank.threads_wait_since
                main, threads = (None if each is None else now - each + 1e-9 for each in times)
                yield e.Said(index, rank.progress._replace(blocked=main, threads_blocked=threads))

    def _feed(self, event, now, steps):
        about_a_rank = isinstance(event, e.Said | e.Exited)
        if about_a_rank and (self.state.swept or not self.state.ranks[event.rank].alive):
            return
        self.state, actions = step(self.state, event, now)
        for action in actions:
            self.actions.append((now, action))
            self.states.append(self.state)
            if isinstance(action, a.Finish):
                self.finish, self.finished_at = action, now
            elif action == a.CountSteps():
                self._feed(e.Counted(steps), now, steps)
            elif action == a.ListRemaining():
                left = tuple(each for each, until in self.rest.items() if now < until)
                self._feed(e.Remaining(left), now, steps)
                self._feed(e.Tick(), now, steps)
            elif isinstance(action, a.Tell) and action.message == m.Announce():
                self._answer(action.rank, now, steps)

    def _answer(self, rank, now, steps):
        if rank not in self.silent:
            spoiled = self.state.ranks[rank].progress.busy
            self._feed(e.Said(rank, m.Marked(self.state.round.number, spoiled)), now, steps)

    @property
    def outcome(self):
        return self.finish.outcome

    def times(self, wanted):
        return [at for at, action in self.actions if action == wanted]

    def killed(self, rank):
        kills = ((at, each) for at, each in self.actions if isinstance(each, a.Kill))
        return [at for at, each in kills if each.rank == rank]

    def told(self, rank, kind):
        """When the rank was sent each message of this kind."""
        tells = ((at, each) for at, each in self.actions if isinstance(each, a.Tell))
        return {at: t.message for at, t in tells if t.rank == rank and isinstance(t.message, kind)}

    def of_kind(self, kind):
        return [action for _, action in self.actions if isinstance(action, kind)]


def exits(at, rank, code=0):
    return at, e.Exited(rank, Death(code))


def says(at, rank, message):
    return at, e.Said(rank, message)


def hears(rank, signum):
    return says(STEP, rank, m.Heard(signum))


def ready(*ranks):
    return [says(0, rank, each) for rank in ranks for each in (m.Ready(1), m.Joined())]


def works(at, rank, count=0, key=GLOO, **facts):
    """It has made so many collectives, and waits for none."""
    return says(at, rank, m.Progress(Sighting(rank, {key: count}), **facts))


def waiting(rank, name="all_reduce", number=1, key=GLOO, peer=None):
    needs = "all" if peer is None else "peer"
    operation = Operation(key, name, number, peer=peer, needs=needs)
    counts = {key: number if peer is None else 0}
    messages = {} if peer is None else {(key, name, peer): number}
    return Sighting(rank, counts, messages, (), (operation,), (), (0,), True)


def waits(at, rank, name="all_reduce", number=1, key=GLOO, peer=None, **facts):
    """Its main thread blocks now, and stays so until it reports something else."""
    facts = {"blocked": 0, "in_a_wait": True, "busy": key.backend == "nccl", **facts}
    return says(at, rank, m.Progress(waiting(rank, name, number, key, peer), **facts))


def leaves(at, rank, count=0, key=GLOO, messages=()):
    return says(at, rank, m.Left(Sighting(rank, {key: count}, dict(messages)), at))


def finishes(at, rank):
    return [says(at, rank, m.Ended()), exits(at, rank)]


def raises(at, rank):
    return [says(at, rank, m.Ended(BOOM._replace(at=at))), exits(at, rank, 1)]


def obeys(at, rank, signum):
    return [
        says(at, rank, m.Raised(at)),
        says(at, rank, m.Ended(interrupted=True)),
        exits(at, rank, -signum),
    ]


def node_ends(at, node=1, stop=None, **outcome):
    end = Outcome(**{"ranks": (RankEnd(10 * node, 1, "finished", 0),), **outcome})
    return at, e.NodeSaid(node, NodeView(stop, closing=True, steps=0, end=end))
