"""The ops with a recurrent state."""
