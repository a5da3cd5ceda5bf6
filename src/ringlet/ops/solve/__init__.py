"""Lower-triangular systems, small enough for one program each."""

LARGEST = 64
