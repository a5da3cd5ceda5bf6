"""The prefix cache's tier on disk, which outlives the process."""

from ringlet.engine.disk_cache.loader import DiskLoader
from ringlet.engine.disk_cache.saver import DiskSaver
from ringlet.engine.disk_cache.store import DiskStore

__all__ = ["DiskLoader", "DiskSaver", "DiskStore"]
