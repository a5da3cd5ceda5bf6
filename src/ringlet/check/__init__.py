"""`ringlet check`: runs every op's test cases, mutates them, or compiles them for other GPUs. Private."""
