"""Holds each call that returns to its jaxtyping annotations.

The check comes after the call, so that bad input still meets the package's own errors. It watches through
`sys.monitoring`, so the functions under test are the very ones that users get.
"""

import annotationlib
import functools
import inspect
import sys
import typing

import jax
import numpy as np
from jaxtyping import AbstractArray, jaxtyped

TOOL = 4
_EVENTS = sys.monitoring.events
_hints, _arguments = {}, {}


def watch_package(package):
    """Watch every function and method, in the modules that are imported, whose annotations have shapes."""
    modules = [module for name, module in sys.modules.items() if name.partition(".")[0] == package]
    members = [member for module in modules for member in vars(module).values()]
    own = [member for member in members if callable(member) and member.__module__.startswith(package)]
    for member in own:
        for each in list(vars(member).values()) if inspect.isclass(member) else [member]:
            # Not a named tuple's constructor, through which `vmap` also passes stacked arrays.
            if inspect.isfunction(function := inspect.unwrap(each)) and function.__module__.startswith(package):
                watch(function)


def watch(function):
    if hints := _shaped(function):
        _hints[function.__code__] = hints
        sys.monitoring.set_local_events(TOOL, function.__code__, _EVENTS.PY_START | _EVENTS.PY_RETURN)
    return function


def _shaped(owner):
    """Give the annotations that have shapes. A named tuple's are those of its fields."""
    found = {}
    for name, hint in annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF).items():
        for kind in filter(inspect.isclass, typing.get_args(hint) if isinstance(hint, typing.Union) else [hint]):
            if issubclass(kind, AbstractArray) and kind.dtype.__name__ not in ("Key", "UInt32"):
                found[name] = kind.dtype[jax.ShapeDtypeStruct, kind.dim_str]
            elif name == "return" and issubclass(kind, tuple):
                found |= {f"return.{field}": each for field, each in _shaped(kind).items()}
    return found


def _described(name, value, hint, options):
    """Give a value's shape and dtype, with its axes where the default options have them, as annotations do."""
    if isinstance(value, list | tuple) and not any(isinstance(x, jax.Array) for x in jax.tree.leaves(value)):
        value = np.asarray(value)
    if not isinstance(value, jax.Array | np.ndarray):
        return None
    shape, axes = list(value.shape), hint.dim_str.split()
    if options.get("layout") == "NHWC" and axes[-1:] in (["width"], ["out_width"]) and len(shape) >= 3:
        shape.insert(-2, shape.pop())
    if "*rest" in axes and -len(shape) <= options.get("channel_axis", 1) < len(shape):
        shape.insert(1, shape.pop(options.get("channel_axis", 1)))
    if options.get(f"transpose_{name}"):
        shape.reverse()
    return jax.ShapeDtypeStruct(shape, value.dtype.newbyteorder("="))


def _started(code, offset):
    frame, hints = sys._getframe(1), _hints[code]
    given = dict(frame.f_locals)
    options = {name: value for name, value in given.items() if isinstance(value, str | int)}
    described = {name: _described(name, given[name], hints[name], options) for name in hints if name in given}
    _arguments[id(frame)] = described, options


def _returned(code, offset, result):
    hints, (described, options) = _hints[code], _arguments.pop(id(sys._getframe(1)))
    for name in [name for name in hints if name.startswith("return")]:
        value = functools.reduce(getattr, name.split(".")[1:], result)
        described[name] = _described(name, value, hints[name], options)
    with jaxtyped("context"):
        for name, value in described.items():
            hint = hints[name]
            assert value is None or isinstance(value, hint), (
                f"{name} of {code.co_qualname} is no {hint.dtype.__name__}[{hint.dim_str}] in {described}"
            )


sys.monitoring.use_tool_id(TOOL, "shapes")
sys.monitoring.register_callback(TOOL, _EVENTS.PY_START, _started)
sys.monitoring.register_callback(TOOL, _EVENTS.PY_RETURN, _returned)
