"""Networks as data: the graph of layers, how it runs, and what it costs."""

from timl_jax.net._call import CallOptions, Outputs, call_net, check_images
from timl_jax.net._graph import INPUT, blaming, bounded_shape
from timl_jax.net._identity import class_chooser, layer_probes, same_probes
from timl_jax.net._lowering import NetStep
from timl_jax.net._net import Net
from timl_jax.net._packing import pack_net
from timl_jax.net._serialize import is_users, net_arguments
from timl_jax.net._steps import run_layers

__all__ = [
    "INPUT",
    "CallOptions",
    "Net",
    "NetStep",
    "Outputs",
    "blaming",
    "bounded_shape",
    "call_net",
    "check_images",
    "class_chooser",
    "is_users",
    "layer_probes",
    "net_arguments",
    "pack_net",
    "run_layers",
    "same_probes",
]
