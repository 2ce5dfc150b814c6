"""Finding the equations that have a faster form, at any depth of a jaxpr, and running that in their place."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun, primitives
from jax.interpreters import ad
from jaxtyping import PyTree

from timl_jax._checks import is_traced
from timl_jax._errors import ArgumentError
from timl_jax.ops import is_whole
from timl_jax.rewriting import _poolings
from timl_jax.rewriting._convolutions import faster_convolution

FlatFunction = Callable[..., Sequence[Any]]

_FORMS: dict[Primitive, Callable[..., Callable[..., jax.Array] | None]] = {
    primitives.conv_general_dilated_p: faster_convolution,
    primitives.reduce_window_max_p: _poolings.faster_max,
    primitives.reduce_window_sum_p: _poolings.faster_sum,
    primitives.select_and_scatter_add_p: _poolings.faster_max_gradient,
}
# Others that hold jaxprs give them another meaning, as Pallas does, or another context, as `shard_map` does.
_CALLS = {
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.remat_p,
    primitives.scan_p,
    primitives.while_p,
    primitives.cond_p,
}


class _Inlined(Primitive):
    """It stands in an equation only while a jaxpr is evaluated, and calls a Python function there."""

    multiple_results = True

    def bind(self, *operands: Any, **params: Any) -> Any:
        return params["function"](*operands)


_inlined = _Inlined("timl_inlined")
# The same jaxpr must give the same object, or `jit` would compile it again on each eager call.
_retraced = weakref.WeakKeyDictionary[Any, Any]()


def run_rewritten[Result](thunk: Callable[[], Result]) -> Result:
    """Trace a function of no arguments, and run the faster form of that."""
    untraced: list[Any] = []

    def traced() -> list[jax.Array]:
        leaves, structure = jax.tree.flatten(thunk())
        untraced.extend([[None if is_traced(leaf) else leaf for leaf in leaves], structure])
        return [leaf for leaf in leaves if is_traced(leaf)]

    closed = jax.make_jaxpr(traced)()
    found, (leaves, structure) = iter((_faster(closed) or jaxpr_as_fun(closed))()), untraced
    return jax.tree.unflatten(structure, [next(found) if leaf is None else leaf for leaf in leaves])


def _faster(closed: ClosedJaxpr) -> FlatFunction | None:
    """Give a jaxpr as a function, if some of it has a faster form."""
    eqns = closed.jaxpr.eqns
    forms = [_faster_equation(eqn) for eqn in eqns]
    if not any(forms):
        return None
    pairs = zip(eqns, forms, strict=True)
    eqns = [eqn.replace(primitive=_inlined, params={"function": form}) if form else eqn for eqn, form in pairs]
    return jaxpr_as_fun(ClosedJaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts))


def _faster_equation(eqn: JaxprEqn) -> FlatFunction | None:
    if eqn.primitive in _FORMS:
        return _kernel_for(eqn)
    if eqn.primitive in _CALLS:
        params = jax.tree.map(_faster_jaxpr, held := {k: v for k, v in eqn.params.items() if _holds_jaxprs(v)})
        return None if params == held else functools.partial(_bind, eqn.primitive, eqn.params | params)
    if eqn.primitive in (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p):
        if (primal := _faster(eqn.params["call_jaxpr"])) is None:
            return None
        with_rule = _with_jvp if eqn.primitive is primitives.custom_jvp_call_p else _with_vjp
        return with_rule(primal, functools.partial(_bind, eqn.primitive, eqn.params))
    return None


def _kernel_for(eqn: JaxprEqn) -> FlatFunction | None:
    avals: list[Any] = [each.aval for each in (*eqn.invars, *eqn.outvars)]
    for aval in avals:
        fixed = all(isinstance(size, int) for size in aval.shape)
        if not (fixed and aval.dtype == "float32" and is_whole(aval)) or avals[-1].weak_type:
            return None
    try:
        form = _FORMS[eqn.primitive](*(aval.shape for aval in avals), **eqn.params)
    except ArgumentError:  # a geometry past our limits
        return None
    return form and (lambda *operands: [form(*operands)])


def _holds_jaxprs(value: object) -> bool:
    return isinstance(value[0] if isinstance(value, tuple) and value else value, Jaxpr | ClosedJaxpr)


def _faster_jaxpr(jaxpr: Any) -> Any:
    """Give the jaxpr of the faster form, or else the same one."""
    if jaxpr not in _retraced:
        closed = jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())
        new = (function := _faster(closed)) and jax.make_jaxpr(function)(*closed.in_avals)
        _retraced[jaxpr] = new.jaxpr if new and closed is not jaxpr else new
    return _retraced[jaxpr] or jaxpr


def _bind(primitive: Primitive, params: dict[str, Any], *operands: jax.Array) -> Sequence[jax.Array]:
    return primitive.bind(*operands, **primitive.get_bind_params(params))


def _of_some(
    function: FlatFunction, operands: Sequence[jax.Array]
) -> Callable[[dict[int, jax.Array]], list[jax.Array]]:
    """Give a function of those operands that a dict names by their places. A rule may not bear tangents of the rest."""
    return lambda some: list(function(*(dict(enumerate(operands)) | some).values()))


def _with_jvp(primal: FlatFunction, original: FlatFunction) -> FlatFunction:
    """Give the faster primal the original's rule, which is rewritten when it is traced."""

    def rule(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> PyTree:
        moves = {place: each for place, each in enumerate(tangents) if not isinstance(each, SymbolicZero)}
        moving = {place: primals[place] for place in moves}
        return run_rewritten(lambda: jax.jvp(_of_some(original, primals), (moving,), (moves,)))

    function = jax.custom_jvp(lambda *operands: list(primal(*operands)))
    function.defjvp(rule, symbolic_zeros=True)
    return function


def _with_vjp(primal: FlatFunction, original: FlatFunction) -> FlatFunction:
    """Give the faster primal the original's two passes, which are rewritten when they are traced."""

    def forward(*primals: jax.custom_derivatives.CustomVJPPrimal) -> PyTree:
        values = [each.value for each in primals]
        moving = {place: each.value for place, each in enumerate(primals) if each.perturbed}
        outputs, pull = run_rewritten(lambda: jax.vjp(_of_some(original, values), moving))
        return outputs, (pull, dict.fromkeys(range(len(primals))))

    def backward(saved: PyTree, cotangents: Sequence[jax.Array]) -> tuple[jax.Array | None, ...]:
        pull, nones = saved
        whole = [ad.zeros_like_aval(each.aval) if isinstance(each, SymbolicZero) else each for each in cotangents]
        return tuple((nones | run_rewritten(lambda: pull(whole)[0])).values())

    function = jax.custom_vjp(lambda *operands: list(primal(*operands)))
    function.defvjp(forward, backward, symbolic_zeros=True)
    return function
