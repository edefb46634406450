"""Seeded random programs of several ranks, and a slow, plain model of how they run.

The model shares nothing with the analysis that it checks. It goes over every operation again and
again, until nothing changes.
"""

from typing import NamedTuple


class Step(NamedTuple):
    kind: str  # all_reduce, all_gather, send or recv; "wait" for the oldest open one; "read"
    group: tuple[int, ...] = ()
    peer: int | None = None
    is_async: bool = False


def honest(random, ranks, length):
    """All ranks follow one order, so it ends. Return the groups, and each rank's steps."""
    subsets = (tuple(sorted(random.sample(range(ranks), random.randint(2, ranks)))) for _ in "abc")
    groups = list(dict.fromkeys([tuple(range(ranks)), *subsets]))
    program = [[] for _ in range(ranks)]
    for _ in range(length):
        if random.random() < 0.4:
            source, target = random.sample(range(ranks), 2)
            parts = {
                source: Step("send", groups[0], target),
                target: Step("recv", groups[0], source),
            }
        else:
            group = random.choice(groups)
            parts = dict.fromkeys(group, Step(random.choice(["all_reduce", "all_gather"]), group))
        for rank, step in parts.items():
            steps = program[rank]
            is_open = sum(each.is_async - (each.kind == "wait") for each in steps)
            steps.append(step._replace(is_async=not is_open and random.random() < 0.3))
            steps += [Step("wait")] * is_open + [Step("read")] * (random.random() < 0.4)
    for steps in program:
        steps += [Step("wait")] * sum(each.is_async - (each.kind == "wait") for each in steps)
        steps.append(Step("read"))
    return groups, program


def damaged(random, program):
    """One rank swaps two operations, makes another, leaves one out, or ends early."""
    program = [list(steps) for steps in program]
    steps = random.choice(program)
    plain = [i for i, step in enumerate(steps) if step.group and not step.is_async]
    if len(plain) >= 2:
        first, second = random.sample(plain, 2)
        how = random.choice(["swap", "swap", "change", "omit", "end"])
        if how == "swap":
            steps[first], steps[second] = steps[second], steps[first]
        elif how == "change":
            other = {"all_reduce": "all_gather", "all_gather": "all_reduce", "send": "recv"}
            steps[first] = steps[first]._replace(kind=other.get(steps[first].kind, "send"))
        elif how == "omit":
            del steps[first]
        else:
            is_open = sum(each.is_async - (each.kind == "wait") for each in steps[:first])
            steps[first:] = [*[Step("wait")] * is_open, Step("read")]
    return program


class Posted(NamedTuple):
    step: Step
    position: int  # in the rank's program
    number: int
    after: tuple[int, ...]  # what the rank had waited for by then

    @property
    def lane(self):
        return self.step.group, self.step.peer


class Model:
    """In Gloo a wait blocks the rank. In NCCL it holds up later operations, and the next read."""

    def __init__(self, program, backend):
        self.program, self.is_nccl = program, backend == "nccl"
        self.position = [0] * len(program)
        self.posted = [[] for _ in program]
        self.awaited = [[] for _ in program]
        self.ended = set()

    def is_done(self, rank):
        return self.position[rank] == len(self.program[rank]) and not self.blockers(rank)

    def is_reading(self, rank):
        position = self.position[rank]
        return bool(position) and (
            not self.is_nccl or self.program[rank][position - 1].kind == "read"
        )

    def blockers(self, rank):
        """Its own operations that keep it from its next step."""
        is_reading = self.is_reading(rank)
        return [i for i in self.awaited[rank] if is_reading and (rank, i) not in self.ended]

    def movable(self):
        ranks = range(len(self.program))
        return [rank for rank in ranks if not self.is_done(rank) and not self.blockers(rank)]

    def move(self, rank):
        step, posted = self.program[rank][self.position[rank]], self.posted[rank]
        if step.group:
            number = 1 + sum(self._series(each.step) == self._series(step) for each in posted)
            posted.append(Posted(step, self.position[rank], number, tuple(self.awaited[rank])))
        if step.kind == "wait":
            self.awaited[rank].append(min(set(range(len(posted))) - set(self.awaited[rank])))
        elif step.group and not step.is_async:
            self.awaited[rank].append(len(posted) - 1)
        self.position[rank] += 1
        self._settle()

    def run(self):
        while ranks := self.movable():
            self.move(ranks[0])
        return self

    def _series(self, step):
        return step.group, step.peer, step.kind if step.peer is not None else None

    def counterparts(self, rank, index):
        """By rank: the index of its part of the same operation, or None if it has not made it."""
        own = self.posted[rank][index]
        step = own.step
        if step.peer is not None:
            step = Step("recv" if step.kind == "send" else "send", step.group, rank)
        found = dict.fromkeys(step.group if step.peer is None else [own.step.peer])
        for peer in found:
            for i, each in enumerate(self.posted[peer]):
                if (self._series(each.step), each.number) == (self._series(step), own.number):
                    found[peer] = i
        return found

    def has_started(self, rank, index):
        own = self.posted[rank][index]
        lane = [i for i, each in enumerate(self.posted[rank][:index]) if each.lane == own.lane]
        return not self.is_nccl or all((rank, i) in self.ended for i in (*own.after, *lane))

    def obstacles(self, rank, index):
        """The ranks that have not started their part of it, or have made another kind."""
        own = self.posted[rank][index].step
        return {
            peer
            for peer, i in self.counterparts(rank, index).items()
            if i is None
            or not self.has_started(peer, i)
            or (own.peer is None and self.posted[peer][i].step.kind != own.kind)
        }

    def _settle(self):
        parts = [(rank, i) for rank, posted in enumerate(self.posted) for i in range(len(posted))]
        while more := [
            part
            for part in parts
            if part not in self.ended and self.has_started(*part) and not self.obstacles(*part)
        ]:
            self.ended.update(more)
