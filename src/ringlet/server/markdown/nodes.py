"""The tree that the page receives. It holds no HTML source, so nothing in it can be run."""

from typing import NamedTuple


class Element(NamedTuple):
    """In JSON this is `[tag, attributes, children]`."""

    tag: str
    attributes: dict[str, str]
    children: list["Element | str"]

    def add(self, node: "Element | str") -> None:
        """Append a node. Neighbouring texts become one, which the page can then extend in place."""
        if isinstance(node, str) and self.children and isinstance(last := self.children[-1], str):
            self.children[-1] = last + node
        elif node:
            self.children.append(node)
