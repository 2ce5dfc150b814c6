"""Float32 loops for one shape, written in Python and compiled for the CPU at hand.

`language` is what they are written in, `kernel` what they are made of, and `machine`, `threads` and `bridge` run them
inside XLA. Each other file is a kernel. Nothing here knows of layers, or of derivatives.
"""
