"""Grouping a log's calls into sessions, so that each reply is trained on once.

    call 1   A a              joined: call 2 holds it exactly
    call 2   A a B b          trains a and b
    call 3     [B b] C c      its history was cut, so it trains c alone
    call 4   [A a] B d        a retry, which trains d alone

All of it works on the hashes of calls.py, in time and memory linear in the log.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from dflash.data.calls import Call, Exchange

MATCHED = 3  # the last exchanges of a call, by which a later one's history is matched to it
MOST_RETRIES, MOST_BRANCHES = 3, 8  # of one call. With more, it is how many chats open.


@dataclass
class Joined:
    """What becomes of each call, by its index."""

    into: dict[int, int] = field(default_factory=dict)  # another call, which holds all of it
    context: dict[int, tuple[int, ...]] = field(default_factory=dict)  # exchanges that are others'


def join_calls(calls: Sequence[Call], expired: Collection[int], keeps: bool) -> Joined:
    """Give each reply to one call. The `expired` get none, and their replies stay context."""
    joined, firsts, lasts = Joined(), dict[object, int](), dict[int, Exchange]()
    for index, call in enumerate(calls):
        last = call.exchanges[-1]
        again = (last.asked, last.said) if last.said else last.exact_prompt
        if index in expired:
            continue
        if call.is_call and firsts.setdefault(again, index) != index:
            joined.into[index] = firsts[again]
        else:
            lasts[index] = last

    # A call without a reply has nothing to train on, unless the target is to write one.
    writers = (call for call in calls if call.exchanges[-1].reply or (call.is_call and not keeps))
    ends = {key for call in writers for key in _end_keys(call.exchanges)}
    exact_ends = {_exact(last) for index, last in lasts.items() if last.reply or not keeps}
    exact_ends -= {last.exact_prompt for index, last in lasts.items() if not calls[index].is_call}
    holders: dict[int, int] = {}  # by a reply's exact hashes, the call that trains it in passing
    for index in sorted(lasts, key=lambda at: (-len(calls[at].packed), not lasts[at].reply)):
        call, last = calls[index], lasts[index]
        if _exact(last) in holders and (last.reply or call.is_call):
            joined.into[index] = holders[_exact(last)]
            continue
        exchanges, context = call.exchanges, []
        for at, one in enumerate(exchanges[:-1]):
            own = {one.exact_reply, one.exact_prompt} & exact_ends
            is_unclaimed = own and all(key not in holders for key in own)
            if one.reply and not is_unclaimed and ends & {*_history_keys(exchanges, at)}:
                context.append(at)
            elif one.reply:
                holders |= dict.fromkeys((one.exact_reply, one.exact_prompt), index)
                ends.update(_end_keys(exchanges[: at + 1]) if call.is_call else ())
        if last.reply:
            holders.setdefault(last.exact_prompt, index)  # a try that failed is not asked again
        if context:
            joined.context[index] = tuple(context)
    joined.into = {index: joined.into.get(into, into) for index, into in joined.into.items()}
    return joined


def group_sessions(calls: Sequence[Call], by_name_alone: bool) -> list[int]:
    """Each call's session, as the index of one of its calls.

    Calls of one name belong together, and so does a call with the one that it goes on from. With
    `by_name_alone`, the second holds only for those without a name.
    """
    roots = list(range(len(calls)))

    def root(index: int) -> int:
        while roots[index] != index:
            roots[index] = roots[roots[index]]
            index = roots[index]
        return index

    def unite(indices: Sequence[int]) -> None:
        for index in indices[1:]:
            low, high = sorted((root(indices[0]), root(index)))
            roots[high] = low

    named, ends = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    unnamed = [index for index, call in enumerate(calls) if not (by_name_alone and call.session)]
    for index, call in enumerate(calls):
        named[call.session].append(index)
    for index in unnamed:
        for key in _end_keys(calls[index].exchanges):
            ends[key].append(index)

    sequels = defaultdict[int, list[tuple[int, int]]](list)  # by the end that they go on from
    for index in unnamed:
        exchanges = calls[index].exchanges
        history = range(len(exchanges) - 2, -1, -1)
        found = ((key, at) for at in history for key in _history_keys(exchanges, at) if key in ends)
        for key, at in itertools.islice(found, 1):
            sequels[key].append((index, exchanges[at + 1].prompt))
    for key, own in sequels.items():
        times, branches = len(ends[key]), len({following for _, following in own})
        if times <= MOST_RETRIES and branches <= (MOST_BRANCHES if times == 1 else 1):
            unite([*ends[key], *(index for index, _ in own)])
    for name, indices in named.items():
        unite(indices if name else [])

    # A lone call belongs with its copies, or with a call of which it was an earlier try.
    sizes, alike = Counter(map(root, range(len(calls)))), defaultdict[int, list[int]](list)
    for index in unnamed:
        alike[calls[index].exchanges[-1].asked].append(index)
    for indices in alike.values():
        lone = [index for index in indices if sizes[root(index)] == 1]
        others = {root(index) for index in indices if sizes[root(index)] > 1}
        unite([*lone, *others] if len(others) == 1 and len(lone) <= MOST_RETRIES else lone)
    return list(map(root, range(len(calls))))


def _exact(exchange: Exchange) -> int:
    return exchange.exact_reply or exchange.exact_prompt


def _end_keys(exchanges: list[Exchange]) -> Iterator[int]:
    """The keys under which a later call's history finds a call that ends with these exchanges."""
    hashes = [one.reply or one.prompt for one in exchanges[-MATCHED:]]
    yield from (hash((*hashes[first:],)) for first in range(len(hashes)))
    if len(hashes) < MATCHED:  # that history may then hold more than this call did
        yield hash((0, *hashes))


def _history_keys(exchanges: list[Exchange], at: int) -> Iterator[int]:
    """The keys of a call that ended with this exchange, the likeliest first."""
    earlier = [one.reply or one.prompt for one in exchanges[max(0, at - MATCHED + 1) : at]]
    for last in filter(None, (exchanges[at].reply, exchanges[at].prompt)):  # it may have had none
        yield hash((*earlier, last))
        yield from (hash((0, *earlier[first:], last)) for first in range(1, len(earlier) + 1))
