"""Translates a parsed GBNF grammar into Lark that accepts the same language.

llguidance is fast inside a lexeme, so each regular part of the grammar starts as one. But its lexer is greedy
and never backtracks: after `[0-9]+` it cannot find a `"0"`. So a lexeme that could take a character which
might also start the next one is split into its parts, down to single characters if need be.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from itertools import groupby, product

from ringlet.text.grammar.gbnf import Alt, Chars, Node, Ref, Repeat, Rules, Seq, Token
from ringlet.text.grammar.lark import NOTHING, literal

_BUDGET = 2_000_000  # steps of the search for conflicts; past it, every character is its own lexeme


def gbnf_rules(rules: Rules, notes: list[str]) -> str:
    lexemes = _Lexemes(rules)
    try:
        while conflicts := lexemes.conflicts():
            lexemes.whole -= conflicts
    except _OverBudgetError:
        lexemes.whole = {node for node in lexemes.whole if isinstance(node, Chars)}
        notes.append("The grammar is too intricate to split into lexemes, so its masks will be slow.")
    # llguidance looks ahead through forced text, which in `root ::= "a" root` has no end.
    options = '%llguidance {"no_forcing": true}\n' * (not _all_can_end(rules, lexemes.reachable))
    return options + _Writer(rules, lexemes.whole).text()


def _all_can_end(rules: Rules, names: Collection[str]) -> bool:
    endless = dict.fromkeys(reversed(list(names)))

    def ends(node: Node) -> bool:
        match node:
            case Ref(name):
                return name not in endless
            case Seq(items):
                return all(map(ends, items))
            case Alt(items):
                return any(map(ends, items))
            case Repeat(item, low):
                return not low or ends(item)
        return not isinstance(node, Chars) or bool(node.ranges)

    count = None
    while count != (count := len(endless)):
        for name in list(endless):
            if ends(rules[name]):
                del endless[name]
    return not endless


class _OverBudgetError(Exception):
    pass


class _Lexemes:
    """Chooses the nodes that are matched as one lexeme wherever a rule uses them."""

    def __init__(self, rules: Rules) -> None:
        self._rules, self._budget = rules, _BUDGET
        self.whole: set[Node] = set()
        self.reachable: dict[str, None] = {}  # the rules, in the order of their first use
        self._cuts = {0}  # the code points at which a range starts, or after which one ends
        self._find_regular(Ref("root"))

    def _find_regular(self, node: Node) -> bool:
        """Add the nodes that have no recursion and no token. Group them where they are neighbours."""
        match node:
            case Chars(ranges):
                self._cuts.update(cut for low, high in ranges for cut in (low, high + 1))
                regular = True
            case Token():
                regular = False
            case Ref(name):
                if name not in self.reachable:
                    self.reachable[name] = None
                    self._find_regular(self._rules[name])
                regular = self._rules[name] in self.whole
            case Repeat(item):
                regular = self._find_regular(item)
            case Seq(items) | Alt(items):
                if not (regular := all([self._find_regular(item) for item in items])):  # noqa: C419
                    order = sorted(items, key=self.whole.__contains__) if isinstance(node, Alt) else items
                    node.items = []
                    for whole, group in groupby(order, key=self.whole.__contains__):
                        if len(run := list(group)) > 1 and whole:
                            run = [type(node)(run)]
                            self.whole.add(run[0])
                        node.items += run
        if regular:
            self.whole.add(node)
        return regular

    def conflicts(self) -> set[Node]:
        """Return the lexemes that can go on with a character that could also start a following lexeme.

        This determinizes an automaton for a superset of the language: a rule returns to all its callers.
        """
        if self._rules["root"] in self.whole:
            return set()
        nfa = _Automaton(self._rules, self.whole, sorted(self._cuts), self._budget)
        conflicts: set[Node] = set()
        seen = {frozenset([nfa.start])}
        pending = list(seen)
        while pending:
            targets, inside, outside = (
                defaultdict[int, set[int]](set),
                defaultdict[int, set[Node]](set),
                set(),
            )
            for state, crossed in nfa.closure(pending.pop()):
                classes, target, lexeme = nfa.moves[state]
                nfa.spend(len(classes))
                for each in classes:
                    targets[each].add(target)
                    outside.add(each) if crossed else inside[each].add(lexeme)
            clashing = outside & inside.keys()
            conflicts.update(*(inside[each] for each in clashing))
            fresh = {frozenset(states) for each, states in targets.items() if each not in clashing} - seen
            seen |= fresh
            pending += fresh
        self._budget = nfa.budget
        return conflicts


class _Automaton:
    """An NFA over classes of characters that no range tells apart. It marks where each lexeme ends."""

    def __init__(self, rules: Rules, whole: set[Node], cuts: list[int], budget: int) -> None:
        self._rules, self._whole, self._cuts, self.budget = rules, whole, cuts, budget
        self.moves: dict[int, tuple[list[int], int, Node]] = {}  # a state's classes, target and lexeme
        self._empty_moves: list[list[int]] = []
        self._lexeme_ends: set[int] = set()
        self._called: dict[str, tuple[int, int]] = {}  # each rule's entry and exit
        self.start = self._state(self._add(Ref("root"), self._state(), None))
        self._lexeme_ends.add(self.start)

    def spend(self, steps: int) -> None:
        self.budget -= steps
        if self.budget < 0:
            raise _OverBudgetError

    def closure(self, states: frozenset[int]) -> list[tuple[int, bool]]:
        """Return the states that can read next, and for each whether a lexeme ended on the way to it."""
        seen, pending = set(), [(state, False) for state in states]
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                state, crossed = item
                pending += product(self._empty_moves[state], [crossed or state in self._lexeme_ends])
        self.spend(len(seen))
        return [item for item in seen if item[0] in self.moves]

    def _state(self, *empty_moves: int) -> int:
        self.spend(1)
        self._empty_moves.append(list(empty_moves))
        return len(self._empty_moves) - 1

    def _add(self, node: Node, after: int, lexeme: Node | None) -> int:
        """Add states that read `node`, which is part of `lexeme`, and go on to `after`. Return the first."""
        if lexeme is None and (node in self._whole or isinstance(node, Token)):
            lexeme, after = node, self._state(after)
            self._lexeme_ends.add(after)
        match node:
            case Chars(ranges):
                spans = [range(bisect_left(self._cuts, a), bisect_left(self._cuts, b + 1)) for a, b in ranges]
                self.spend(sum(map(len, spans)))
                self.moves[state := self._state()] = (
                    [c for span in spans for c in span],
                    after,
                    lexeme or node,
                )
                return state
            case Token():
                self.moves[state := self._state()] = [-1], after, node
                return state
            case Ref(name) if lexeme:
                return self._add(self._rules[name], after, lexeme)
            case Ref(name):
                if name not in self._called:
                    entry, leaving = self._called[name] = self._state(), self._state()
                    self._empty_moves[entry].append(self._add(self._rules[name], leaving, None))
                entry, leaving = self._called[name]
                self._empty_moves[leaving].append(after)
                return entry
            case Seq(items):
                for item in reversed(items):
                    after = self._add(item, after, lexeme)
                return after
            case Alt(items):
                return self._state(*[self._add(item, after, lexeme) for item in items])
            case Repeat(item, low, high):
                first = self._add(item, loop := self._state(after), lexeme)
                if high is None or high > 1:
                    self._empty_moves[loop].append(first)
                return first if low else self._state(first, after)


class _Writer:
    """Gives each compound node a definition of its own, since llguidance limits nested parentheses."""

    def __init__(self, rules: Rules, whole: set[Node]) -> None:
        self._rules, self._whole = rules, whole
        self._names: dict[tuple[Node, bool], str] = {}
        self._pending: list[tuple[Node, bool]] = []

    def text(self) -> str:
        lines = [f"start: {self._name(self._rules['root'], False)}"]
        while self._pending:
            key = self._pending.pop()
            lines.append(f"{self._names[key]}: {self._body(*key)}")
        return "\n".join(lines)

    def _name(self, node: Node, terminal: bool) -> str:
        terminal |= node in self._whole
        if isinstance(node, Chars):
            ranges = "".join(f"\\x{{{low:x}}}-\\x{{{high:x}}}" for low, high in node.ranges)
            return f"/[{ranges}]/" if ranges else NOTHING
        if isinstance(node, Token):
            return f"<[{'^' * node.negated}{node.id}]>"
        if terminal and (text := _spelling(node)) is not None:
            return literal(text)
        if (node, terminal) not in self._names:
            self._names[node, terminal] = f"{'T' if terminal else 'r'}{len(self._names)}"
            self._pending.append((node, terminal))
        return self._names[node, terminal]

    def _body(self, node: Node, terminal: bool) -> str:
        match node:
            case Ref(name):
                return self._name(self._rules[name], terminal)
            case Seq(items) | Alt(items):
                return (" " if isinstance(node, Seq) else " | ").join(self._name(i, terminal) for i in items)
            case Repeat(item, low, high) if high != 0:
                return f"{self._name(item, terminal)}{{{low},{high or ''}}}"
        return '""'


def _spelling(node: Node) -> str | None:
    """Return the one text that a sequence of single characters matches."""
    if not isinstance(node, Seq):
        return None
    ranges = [item.ranges if isinstance(item, Chars) else () for item in node.items]
    single = all(len(each) == 1 and each[0][0] == each[0][1] for each in ranges)
    return "".join(chr(each[0][0]) for each in ranges) if single else None
