"""The back ends, which run graphs on devices. `base/` is their contract; `registry.py` opens one. Private."""
