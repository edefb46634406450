"""The analysis of who waits for whom, against a brute-force model and on its special cases."""

from collections import Counter, defaultdict
from random import Random

import pytest

from nccl_spawn._policy.waits import proof, replay, verdicts
from nccl_spawn._protocol.groups import UNCOUNTED, GroupKey
from nccl_spawn._protocol.messages import Seen
from nccl_spawn._protocol.sightings import INIT, Operation, Sighting
from nccl_spawn._report import hang_text

import programs


def sighting_of(model, rank, groups, backend):
    """What the rank itself can know. Under NCCL that is not what has ended."""

    def key(group):
        return GroupKey(backend, str(groups.index(group)), hash(group), len(group))

    posted = model.posted[rank]
    counts, messages = {key(group): 0 for group in groups if rank in group}, {}
    operations, streams = [], defaultdict(list)
    for index, (step, _, number, after) in enumerate(posted):
        if step.peer is None:
            counts[key(step.group)] = number
        else:
            messages[key(step.group), step.kind, step.peer] = number
        needs = "all" if step.peer is None else "peer"
        operations.append(Operation(key(step.group), step.kind, number, 4, step.peer, 0, needs))
        streams[None] += [*(~each for each in after), index]
        streams[posted[index].lane] += [index, ~index]
    behind = tuple(model.awaited[rank]) if model.is_reading(rank) else ()
    lanes = tuple(map(tuple, streams.values())) if backend == "nccl" else ()
    return Sighting(rank, counts, messages, (), tuple(operations), lanes, behind, bool(behind))


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_it_agrees_with_the_model_at_every_step_of_random_programs(backend):
    tally = Counter()
    for seed in range(400):
        random = Random(seed)
        groups, program = programs.honest(random, random.randint(2, 5), random.randint(2, 10))
        for _ in range(random.randrange(3)):
            program = programs.damaged(random, program)
        model, final = (programs.Model(program, backend) for _ in "ab")
        final.run()
        ranks = range(len(program))
        while True:
            seen = {rank: sighting_of(model, rank, groups, backend) for rank in ranks}
            gone = {rank for rank in ranks if model.is_done(rank)}
            held = replay.holds(seen)
            assert set(held) == {rank for rank in ranks if model.blockers(rank)}, seed
            for rank, hold in held.items():
                index = seen[rank].operations.index(hold.operation)
                assert model.has_started(rank, index) and (rank, index) not in model.ended, seed
                assert hold.awaited and rank not in hold.awaited, seed
                assert hold.differs or set(hold.awaited) <= model.obstacles(rank, index), seed
            doomed = proof.prove(seen, gone, held).frozen
            assert not any(map(final.is_done, doomed)), seed
            standings = [verdicts.Standing(r, Seen(seen[r]), gone=r in gone) for r in ranks]
            is_deadlock = bool(held) and not model.movable()
            assert bool(verdicts.deadlock(standings)) == is_deadlock, seed
            assert doomed == set(held) or not is_deadlock, seed
            if not model.movable():
                break
            tally["doomed while others move"] += bool(doomed)
            model.move(random.choice(model.movable()))
        tally[is_deadlock] += 1
    assert min(tally.values()) > 50


def test_no_report_of_a_rank_however_inconsistent_fails_the_supervisor():
    """A rank is read while its threads run, and the script may use torch in any way."""
    names = ["all_reduce", "barrier", "broadcast", "send", "recv", "", INIT]
    verdict_count = 0
    for seed in range(5000):
        random = Random(seed)
        pick, keys = random.choice, [NCCL, GLOO, GLOO._replace(name="1", size=3)]

        def small(count=3, random=random):
            return range(random.randint(0, count))

        standings = []
        for rank in range(random.randint(1, 3)):
            numbers = [pick([-1, 4, 8]), pick([None, 0, 1, 5]), pick([0, 1])]
            operations = tuple(
                Operation(pick(keys), pick(names), pick([1, 2]), *numbers, pick(NEEDS))
                for _ in small()
            )
            steps = [step for i in range(len(operations)) for step in (i, ~i)]
            sighting = Sighting(
                pick([rank, rank, rank, None, 0]),
                {pick(keys): pick([UNCOUNTED, 0, 1, 2]) for _ in small()},
                {(pick(keys), pick(names[3:5]), pick([None, 0, 1])): pick([1, 2]) for _ in small()},
                tuple((pick(keys), 0, pick([1, 2])) for _ in small(1)),
                operations,
                tuple(tuple(random.sample(steps, len(small(len(steps))))) for _ in small(2)),
                tuple(small(len(operations))),
                True,
                members={pick(keys): (0, 1, 7) for _ in small(1)},
            )
            seen = Seen(pick([sighting, sighting, sighting, None]))
            standings.append(verdicts.Standing(rank, seen, gone=random.random() < 0.2))
        unknown = tuple(each.rank for each in standings if not each.seen.sighting)
        hang = verdicts.describe(standings, unknown)
        assert hang_text.summary(hang) and len(hang_text.findings(hang, [])) <= len(hang.waits)
        proof.prove({r: seen.sighting for r, seen, *_ in standings}, [0], [1, 2], True).roots([1])
        verdict_count += bool(verdicts.deadlock(standings))
    assert verdict_count > 50


NEEDS = ["all", "peer", "nobody"]
NCCL, GLOO = GroupKey("nccl", "0", 0, 2), GroupKey("gloo", "0", 0, 2)


def blocked_in(seat, operation, **facts):
    key, route = operation.group, (operation.group, operation.name, operation.peer)
    facts = {
        "counts": {key: 0 if operation.is_message else operation.number},
        "messages": {route: operation.number} if operation.is_message else {},
        **facts,
    }
    return Sighting(seat, operations=(operation,), behind=(0,), blocked=True, **facts)


def held(*sightings, **options):
    found = replay.holds(dict(enumerate(sightings)), **options)
    return {rank: hold.awaited for rank, hold in found.items()}


def test_an_unknown_rank_is_awaited_only_as_a_suspect():
    waiting = blocked_in(0, Operation(GLOO, "barrier", 1))
    assert held(waiting, None) == {}
    assert held(waiting, None, suspects=[1]) == {0: (1,)}


def test_an_unknown_peer_is_not_taken_for_the_rank_that_is_listed_in_its_place():
    """In a stop each node lists its own ranks first."""
    assert held(blocked_in(1, Operation(NCCL, "recv", 1, peer=0, needs="peer")), None) == {}


def test_a_rank_with_no_count_is_not_taken_to_be_behind():
    waiting = blocked_in(0, Operation(NCCL, "barrier", 1))
    assert held(waiting, Sighting(1, {NCCL: UNCOUNTED})) == {}
    assert held(waiting, Sighting(1, {NCCL: 0})) == {0: (1,)}


def test_seats_are_not_the_jobs_own_numbers_and_two_worlds_are_not_mixed():
    first, second = (blocked_in(s, Operation(GLOO, "recv", 1, peer=1 - s)) for s in (1, 0))
    assert held(None, first, second) == {1: (2,), 2: (1,)}
    assert held(first, second, first, second) == {}


def test_what_nccl_may_have_buffered_holds_nobody_up():
    def sends(needs):
        return [blocked_in(s, Operation(NCCL, "send", 1, 4, 1 - s, 0, needs)) for s in (0, 1)]

    assert held(*sends("nobody")) == {}
    assert held(*sends("peer")) == {0: (1,), 1: (0,)}
    to_nobody = {0: sends("nobody")[0], 1: Sighting(1, {NCCL: 0})}
    assert [bool(proof.prove(to_nobody, [1], [0], stop).frozen) for stop in (0, 1)] == [False, True]


def test_a_broadcast_may_reach_one_rank_without_the_rest():
    key = NCCL._replace(size=3)
    receiver = blocked_in(1, Operation(key, "broadcast", 1, 4, 0, 0, "peer"))
    assert held(Sighting(0, {key: 1}), receiver, Sighting(2, {key: 0})) == {}
    assert held(Sighting(0, {key: 0}), receiver, Sighting(2, {key: 1})) == {1: (0,)}


def test_a_receive_from_any_rank_takes_any_message_that_is_left():
    waiting = blocked_in(0, Operation(GLOO, "recv", 1, needs="peer"))
    assert held(waiting, Sighting(1, {GLOO: 0})) == {0: (1,)}
    assert held(waiting, blocked_in(1, Operation(GLOO, "send", 1, peer=0, needs="peer"))) == {}


@pytest.mark.parametrize(("size", "expected"), [(4, {}), (8, {0: (1,), 1: (0,)})])
def test_nccls_barrier_is_a_small_all_reduce(size, expected):
    barrier = blocked_in(0, Operation(NCCL, "barrier", 1))
    assert held(barrier, blocked_in(1, Operation(NCCL, "all_reduce", 1, size))) == expected


def test_the_first_group_awaits_only_ranks_that_it_is_sure_to_need():
    def making(size):
        init = Operation(GroupKey("", "0", 0, size), INIT, 1)
        return Sighting(operations=(init,), behind=(0,), blocked=True)

    assert held(making(3), making(3), Sighting()) == {0: (2,), 1: (2,)}
    assert held(making(2), making(2), Sighting()) == {}
    assert held(making(2), making(2)) == {}
