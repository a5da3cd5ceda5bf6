"""The Python API, and the layer under it that joins text to the engine.

Import its public names from `ringlet`; this path is not promised. Private.
"""

from ringlet.llm.generation import Reply
from ringlet.llm.model import Model, load

__all__ = ["Model", "Reply", "load"]
