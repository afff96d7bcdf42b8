"""Learns what a small piece of a model computes, by running it on samples.

    norms, norm_recipes              which norm a module is, and how it rounds in each kind of call
    channel_norms, channel_recipes   the same, for a norm over channels
    activations, gates               which activation a module is, and which gate a method
    experts, implementations         whether a module is a mixture of experts, and of which kind
    rotations, rotary_calls          which rotary embedding a function is

Each runs the code in the `sandbox`, on a thread of its own (`isolation`), and with a `standin` in
place of the module. A verdict lasts while the `dependencies` of the code stay as they were.
"""
