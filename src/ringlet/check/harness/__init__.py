"""The harness for cases: their base classes, seeded inputs, and hooks on launches."""
