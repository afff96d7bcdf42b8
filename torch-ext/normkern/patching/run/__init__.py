"""What a rewritten forward calls.

Each expression that could be part of a fusion has become the call of a `Site`. Where a later site
might absorb it, the site returns a `Step`, which says what to compute. The call's `Frame` computes
a step when the code reads it, or before anything that could change what it reads. A `Fusion` then
runs one kernel for it and the steps that lead to it. No step ever leaves the rewritten code.
"""
