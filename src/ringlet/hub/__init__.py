"""From the name that a person types to files on this disk. Private."""

from ringlet.hub.locate import locate_checkpoint, locate_model

__all__ = ["locate_checkpoint", "locate_model"]
