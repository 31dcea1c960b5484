"""A traced function as one flat list of equations, which can be cut and run in part."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core
from jax.extend.core import primitives

Atom: TypeAlias = Any  # core.Var or core.Literal

_CALLS = {primitives.jit_p, primitives.closed_call_p, primitives.remat_p}
_CUSTOM_CALLS = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}
_PRODUCTS = {jax.lax.dot_general_p, jax.lax.conv_general_dilated_p, jax.lax.scatter_add_p}


@dataclasses.dataclass
class Program:
    """Equations with every call opened, and the values of their inputs."""

    source: core.Jaxpr
    inputs: dict[core.Var, Any]
    equations: list[core.JaxprEqn] = dataclasses.field(default_factory=list)
    outputs: list[Atom] = dataclasses.field(default_factory=list)

    @classmethod
    def flatten(cls, traced: core.ClosedJaxpr, arguments: Sequence[Any]) -> "Program":
        program = cls(traced.jaxpr, dict(zip(traced.jaxpr.invars, arguments, strict=True)))
        program.outputs = program._inline(traced, traced.jaxpr.invars)
        return program

    def reached_from(self, sources: Iterable[core.Var]) -> set[core.Var]:
        """Every variable whose value may depend on `sources`."""
        reached = set(sources)
        for equation in self.equations:
            hits = [isinstance(atom, core.Var) and atom in reached for atom in equation.invars]
            if equation.primitive.name == "optimization_barrier":
                reached.update(out for out, hit in zip(equation.outvars, hits, strict=True) if hit)
            elif any(hits):
                reached.update(equation.outvars)
        return reached

    def evaluate(self, wanted: Sequence[Atom]) -> list[jax.Array]:
        """Runs only the equations that `wanted` needs, and those with side effects."""
        needed = {atom for atom in wanted if isinstance(atom, core.Var)}
        kept = []
        for equation in reversed(self.equations):
            if equation.effects or not needed.isdisjoint(equation.outvars):
                kept.append(equation)
                needed.update(atom for atom in equation.invars if isinstance(atom, core.Var))
        debug_info = self.source.debug_info._replace(arg_names=None, result_paths=None)
        cut = core.Jaxpr([], list(self.inputs), wanted, kept[::-1], self.source.effects, debug_info)
        return jax.core.eval_jaxpr(cut, [], *self.inputs.values())

    def _inline(self, callee: Any, arguments: Sequence[Atom]) -> list[Atom]:
        # Variables are renamed because one cached body can be called many times.
        jaxpr = getattr(callee, "jaxpr", callee)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(callee, "consts", ()), strict=True):
            names[variable] = core.Var(variable.aval)
            self.inputs[names[variable]] = value

        def rename(atoms: Sequence[Atom]) -> list[Atom]:
            return [names[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = rename(equation.invars)
            if _should_open(equation):
                if equation.params.get("differentiated") and equation.params.get("prevent_cse"):
                    inputs = self._barrier(inputs)
                outputs = self._inline(equation.params.get("jaxpr", equation.params.get("call_jaxpr")), inputs)
            else:
                outputs = [core.Var(variable.aval) for variable in equation.outvars]
                self.equations.append(equation.replace(invars=inputs, outvars=outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return rename(jaxpr.outvars)

    def _barrier(self, atoms: Sequence[Atom]) -> list[Atom]:
        """Stops the compiler from merging an opened `remat` back into the forward pass."""
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        return self._inline(jax.make_jaxpr(jax.lax.optimization_barrier)(shapes), atoms)


def _should_open(equation: core.JaxprEqn) -> bool:
    # Opening a custom rule discards it, which matters to whoever differentiates us in turn.
    if equation.primitive in _CUSTOM_CALLS:
        return _holds_product(equation)
    return equation.primitive in _CALLS


def _holds_product(equation: core.JaxprEqn) -> bool:
    return equation.primitive in _PRODUCTS or any(
        _holds_product(inner) for jaxpr in core.jaxprs_in_params(equation.params) for inner in jaxpr.eqns
    )
