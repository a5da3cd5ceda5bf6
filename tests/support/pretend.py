"""A device for the scheduler, whose next token is a hash of all that its caches hold."""

from ringlet.graph.ops.state import PAGE

END = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def alone(prompt, max_tokens):
    reply = []
    while len(reply) < max_tokens and (token := next_token(prompt + reply)) != END:
        reply.append(token)
    return reply


class PretendDevice:
    def __init__(self, recurrent=True, window=0):
        self.recurrent, self.prefilled = recurrent, 0
        self.cells, self.states, self.latest = {}, {}, {}
        self.window, self.swa_cells = window, {}

    def copy(self, copies):
        for kind, source, target in copies:
            if kind != "state":
                cells = self.cells if kind == "page" else self.swa_cells
                cells |= {(target, at): cells.get((source, at)) for at in range(PAGE)}
            else:
                self.states[target] = self.states[source]

    def check_windows(self, chunks, seen):
        """All rows are written before any is read, as on a device."""

        def cells(chunk, first):
            tokens = seen[chunk.write_slot]
            places = range(max(first, 0), len(tokens))
            return {(chunk.swa_pages[at // PAGE], at % PAGE): (at, tokens[at]) for at in places}

        for chunk in chunks:
            self.swa_cells |= cells(chunk, chunk.num_computed_tokens)
        for chunk in chunks:
            wanted = cells(chunk, chunk.num_computed_tokens + 1 - self.window)
            assert len(wanted) == min(chunk.num_computed_tokens, self.window - 1) + len(chunk.tokens)
            assert wanted.items() <= self.swa_cells.items()

    def run(self, step):
        seen = {}
        self.copy(step.copies_before)
        self.prefilled += sum(len(chunk.tokens) for chunk in step.prefills)
        for chunk in step.decodes + step.prefills:
            tokens = [self.latest[-1 - token] if token < 0 else token for token in chunk.tokens]
            cells = [
                (chunk.pages[at // PAGE], at % PAGE) for at in range(chunk.num_computed_tokens + len(tokens))
            ]
            self.cells.update(zip(cells[chunk.num_computed_tokens :], tokens, strict=True))
            seen[chunk.write_slot] = [self.cells[cell] for cell in cells]
            if self.recurrent:
                self.states[chunk.write_slot] = (
                    self.states[chunk.read_slot] if chunk.num_computed_tokens else []
                ) + tokens
                assert seen[chunk.write_slot] == self.states[chunk.write_slot]
        if self.window:
            self.check_windows(step.decodes + step.prefills, seen)
        self.copy(step.copies_after)
        self.latest |= {sample.slot: next_token(seen[sample.slot]) for sample in step.samples.values()}
        return {request: self.latest[sample.slot] for request, sample in step.samples.items()}
