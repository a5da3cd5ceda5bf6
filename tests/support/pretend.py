"""A device for the scheduler, whose next token is a hash of all that its caches hold."""

from ringlet.ops.batch import PAGE

END = 0


def next_token(tokens):
    return hash(tuple(tokens)) % 50


def alone(prompt, max_tokens):
    reply = []
    while len(reply) < max_tokens and (token := next_token(prompt + reply)) != END:
        reply.append(token)
    return reply


class PretendDevice:
    def __init__(self, recurrent=True):
        self.recurrent, self.prefilled = recurrent, 0
        self.cells, self.states, self.latest = {}, {}, {}

    def copy(self, copies):
        for paged, source, target in copies:
            if paged:
                self.cells |= {(target, at): self.cells.get((source, at)) for at in range(PAGE)}
            else:
                self.states[target] = self.states[source]

    def run(self, step):
        seen = {}
        self.copy(step.before)
        self.prefilled += sum(len(chunk.tokens) for chunk in step.prefills)
        for chunk in step.decodes + step.prefills:
            tokens = [self.latest[-1 - token] if token < 0 else token for token in chunk.tokens]
            cells = [(chunk.pages[at // PAGE], at % PAGE) for at in range(chunk.past + len(tokens))]
            self.cells.update(zip(cells[chunk.past :], tokens, strict=True))
            seen[chunk.write_slot] = [self.cells[cell] for cell in cells]
            if self.recurrent:
                self.states[chunk.write_slot] = (self.states[chunk.read_slot] if chunk.past else []) + tokens
                assert seen[chunk.write_slot] == self.states[chunk.write_slot]
        self.copy(step.after)
        self.latest |= {draw.slot: next_token(seen[draw.slot]) for draw in step.draws.values()}
        return {request: self.latest[draw.slot] for request, draw in step.draws.items()}
