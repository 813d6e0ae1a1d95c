"""Strings of letters from a regular grammar, as one-hot slots."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from metacog.components.layers import get_constant

END = "end"

# Persaud, McLeod & Cowey (2007), as the MAPS authors ran them.
GRAMMAR_A = ("1 -> X 2 | V 3", "2 -> M 2 | X 4", "3 -> T 3 | V 5", "4 -> T 4 | M", "5 -> R 3 | M")
GRAMMAR_B = ("1 -> X 2 | V 3", "2 -> X 5 | M 3", "3 -> V 4 | T 5", "4 -> T 4 | R 2", "5 -> R 5 | end")

Move = tuple[int, int]  # a letter's index, or -1 for none; the next state, or 0 to stop


def parse_rules(rules: Sequence[str], letters: str) -> list[list[Move]]:
    """Each state's moves, after those of state 0, which has ended. The first rule's state is 1."""
    bodies: dict[str, str] = {}
    for rule in rules:
        state, arrow, body = (part.strip() for part in rule.replace("→", "->").partition("->"))
        if not arrow or len(state.split()) != 1:
            raise ValueError(f"{rule!r} is not a rule like '1 -> X 2 | V 3'")
        bodies[state] = f"{bodies[state]} | {body}" if state in bodies else body
    if not bodies:
        raise ValueError("a grammar needs at least one rule")
    numbers = {state: number for number, state in enumerate(bodies, start=1)}

    def parse_move(text: str) -> Move:
        match text.split():
            case [word] if word == END:
                return -1, 0
            case [letter, *rest] if len(rest) < 2:
                if letter not in set(letters):
                    raise ValueError(f"{letter!r} is not one of the letters {letters}; a move looks like 'X 2'")
                if rest and rest[0] not in {*numbers, END}:
                    raise ValueError(f"the state {rest[0]!r} has no rule; the states are {', '.join(numbers)}")
                return letters.index(letter), numbers.get(rest[0], 0) if rest else 0
        raise ValueError(f"{text.strip()!r} is not a move like 'X 2', 'X' or '{END}'")

    moves = [[parse_move(text) for text in body.split("|")] for body in bodies.values()]
    if all(letter < 0 for letter, _ in moves[0]):
        raise ValueError("the first rule gives no letter")
    return [[(-1, 0)], *moves]


class StringSampler:
    """Draws strings by walking an automaton, until it ends or reaches a length cap that is uniform on a range.

    A state's moves are equally likely, except that `end` is excluded before `shortest` letters if another move exists.
    Without rules, any letter may follow any other.
    """

    def __init__(self, rules: Sequence[str] | None, letters: str, shortest: int, longest: int) -> None:
        self.shortest, self.longest = shortest, longest
        self.slot_size = len(letters) + 1  # the paper's slots have one unit more than its letters
        self.letters, self.moves = len(letters), None if rules is None else parse_rules(rules, letters)

    def sample_strings(self, count: int, device: torch.device) -> Tensor:
        """Shape `(count, longest × slot_size)`; empty slots are zero."""
        cap = torch.randint(self.shortest, self.longest + 1, (count, 1), device=device)
        if self.moves is None:
            letters = torch.randint(self.letters, (count, self.longest), device=device)
        else:
            letters = self.sample_letters(self.moves, count, device)
        present = (torch.arange(self.longest, device=device) < cap) & (letters >= 0)
        one_hots = F.pad(torch.eye(self.slot_size, device=device), (0, 0, 1, 0))
        return F.embedding((letters + 1) * present, one_hots).flatten(1)

    def sample_letters(self, moves: list[list[Move]], count: int, device: torch.device) -> Tensor:
        early = [[move for move in options if move[0] >= 0] or options for options in moves]
        tables = [build_move_table(choices, device) for choices in (early, moves)]
        state, letters = torch.ones(count, dtype=torch.long, device=device), []
        for position in range(self.longest):
            table, options = tables[position >= self.shortest]
            choice = torch.randint(2**30, (count,), device=device) % options[state]
            letter, state = table[state, choice].unbind(1)
            letters.append(letter)
        return torch.stack(letters, dim=1)


def build_move_table(moves: list[list[Move]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The moves padded to `(state_count, max_move_count, 2)`, and how many each state has."""
    counts = tuple(map(len, moves))
    padded = tuple((*options, *[(-1, 0)] * (max(counts) - len(options))) for options in moves)
    return get_constant(padded, torch.long, device), get_constant(counts, torch.long, device)
