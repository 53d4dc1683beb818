"""Lets several programs share one result with no second launch: each leaves its part, and the last joins them all.

It joins them in a fixed order, so the bits do not depend on which came last. No program waits for another.
"""

import triton
import triton.language as tl


@triton.jit
def arrives_last(counter, programs):
    """Call it after storing a part. The last program leaves the counter at zero, as the first one found it."""
    tl.debug_barrier()  # one thread counts for all, and its release must cover their stores
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def load_part_of_another(pointer, mask, other):
    return tl.load(pointer, mask=mask, other=other, cache_modifier=".cg")  # past this compute unit's own cache
