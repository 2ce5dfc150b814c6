"""Networks as data: the graph of layers, how it runs, and what it costs."""
