"""The tasks that have a name."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations, permutations
from os import PathLike
from pathlib import Path

from hf_state.automata.automaton import Automaton


def load_task(task: str | PathLike[str]) -> Automaton:
    """The target machine of a named task, or of an automaton file."""
    if isinstance(task, str) and task in TASKS:
        return TASKS[task]()
    if not Path(task).is_file():
        raise ValueError(
            f"Unknown task {str(task)!r}; choose from {', '.join(TASKS)}, "
            "or give the path of an automaton file."
        )
    return Automaton.read(task)


def _machine(states: Sequence[str], moves: Mapping[str, Callable[[str], str]]) -> Automaton:
    """Starts in the first state, and is labelled by its state."""
    arcs = {state: {symbol: move(state) for symbol, move in moves.items()} for state in states}
    return Automaton.from_dict({"start": states[0], "transitions": arcs})


def _cyclic(order: int) -> Automaton:
    """The running sum modulo `order`, with every increment as a symbol."""

    def add(increment: int, total: str) -> str:
        return str((int(total) + increment) % order)

    return _machine([str(n) for n in range(order)], {str(n): partial(add, n) for n in range(order)})


def _cups() -> Automaton:
    """Where the ball is, under three cups that trade places. It starts under cup 1."""

    def follow(a: str, b: str, ball: str) -> str:
        return {a: b, b: a}.get(ball, ball)

    moves = {f"swap{a}{b}": partial(follow, a, b) for a, b in combinations("123", 2)}
    return _machine("123", moves)


def _swaps(size: int) -> Automaton:
    """The order of objects A, B, ..., where `swap13` exchanges the first and the third."""

    def exchange(i: int, j: int, order: str) -> str:
        return order.translate(str.maketrans(order[i] + order[j], order[j] + order[i]))

    objects = [chr(ord("A") + i) for i in range(size)]
    pairs = combinations(range(size), 2)
    moves = {f"swap{i + 1}{j + 1}": partial(exchange, i, j) for i, j in pairs}
    return _machine(["".join(order) for order in permutations(objects)], moves)


def _s3() -> Automaton:
    """The order of A, B and C. Each permutation is a symbol: `231` puts the second one first."""

    def arrange(places: str, order: str) -> str:
        return "".join(order[int(place) - 1] for place in places)

    moves = {places: partial(arrange, places) for places in map("".join, permutations("123"))}
    return _machine(["".join(order) for order in permutations("ABC")], moves)


TASKS: dict[str, Callable[[], Automaton]] = {
    "cups": _cups,
    "parity": partial(_cyclic, 2),
    "z16": partial(_cyclic, 16),
    "s3": _s3,
    "s4-swaps": partial(_swaps, 4),
    "s5-swaps": partial(_swaps, 5),
}
