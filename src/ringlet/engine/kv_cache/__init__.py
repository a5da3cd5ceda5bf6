"""The bookkeeping of the paged KV cache and of recurrent states. It only lists copies, and makes none."""
