"""The sections of a reply."""

import secrets
from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["text"]


@dataclass(eq=False)
class Block:
    """It only ever grows, so one thread may read it while another writes."""

    kind: Kind
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: secrets.token_hex(12))

    @property
    def text(self) -> str:
        return "".join(self.pieces)
