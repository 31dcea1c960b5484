"""A traced function as one flat list of equations, which can be cut and run in part."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
from jax.extend import core
from jax.extend.core import primitives

from jaxdp.gradients import bias_sums
from jaxdp.gradients.separation import separated

Atom: TypeAlias = Any  # core.Var or core.Literal

_CALLS = {primitives.jit_p, primitives.closed_call_p, primitives.remat_p}
_CUSTOM_CALLS = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}
_PRODUCTS = {jax.lax.dot_general_p, jax.lax.conv_general_dilated_p, jax.lax.scatter_add_p}


class Stage(NamedTuple):
    """A part of a program, as a function."""

    run: Callable[..., Sequence[Any]]
    inputs: list[Atom]
    outputs: list[Atom]


@dataclasses.dataclass
class Program:
    """Equations with every call opened, and the constants that they read."""

    source: core.Jaxpr
    constants: dict[core.Var, Any] = dataclasses.field(default_factory=dict)
    equations: list[core.JaxprEqn] = dataclasses.field(default_factory=list)
    outputs: list[Atom] = dataclasses.field(default_factory=list)
    # For an equation that has been given more outputs: from the variables that are needed, a stage
    # in its place.
    stand_ins: dict[int, Callable[[set[core.Var]], Stage]] = dataclasses.field(default_factory=dict)

    @classmethod
    def flatten(cls, traced: core.ClosedJaxpr) -> "Program":
        program = cls(traced.jaxpr)
        program.outputs = program.inline(traced, traced.jaxpr.invars)
        return program

    @property
    def inputs(self) -> list[core.Var]:
        return list(self.source.invars)

    def extend(self, function: Callable[..., Any], atoms: Sequence[Atom]) -> list[Atom]:
        """Appends the equations of `function(*atoms)`, and gives its results."""
        shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in atoms]
        return self.inline(jax.make_jaxpr(function)(*shapes), atoms)

    def needs(self, wanted: Sequence[Atom]) -> set[core.Var]:
        """The inputs and constants that `evaluate` would read."""
        return set(self._stages(wanted)[0].inputs)

    def evaluate(self, wanted: Sequence[Atom], given: Mapping[core.Var, Any]) -> list[jax.Array]:
        """Runs only the equations that `wanted` needs, and those with side effects."""
        values = self.constants | dict(given)
        for run, inputs, outputs in self._stages(wanted):
            results = run(
                *(values[atom] if isinstance(atom, core.Var) else atom.val for atom in inputs)
            )
            values |= {
                atom: value
                for atom, value in zip(outputs, results, strict=True)
                if isinstance(atom, core.Var)
            }
        return list(results)

    def _stages(self, wanted: Sequence[Atom]) -> list[Stage]:
        kept: list[core.JaxprEqn] = []
        stages, outputs, live = [], list(wanted), variables(wanted)
        for equation in reversed(self.equations):
            if not equation.effects and live.isdisjoint(equation.outvars):
                continue
            if id(equation) in self.stand_ins:
                stage = self.stand_ins[id(equation)](live)
                stages += [self._stretch(kept, list(live), outputs), stage]
                live = live - set(stage.outputs) | variables(stage.inputs)
                kept, outputs = [], list(live)
            else:
                kept.append(equation)
                live -= set(equation.outvars)
                live |= variables(equation.invars)
        return [self._stretch(kept, list(live), outputs), *reversed(stages)]

    def _stretch(
        self, backwards: list[core.JaxprEqn], inputs: list[core.Var], outputs: list[Atom]
    ) -> Stage:
        debug_info = self.source.debug_info._replace(arg_names=None, result_paths=None)
        cut = core.Jaxpr(
            [],
            inputs,
            outputs,
            bias_sums.as_products(backwards[::-1]),
            self.source.effects,
            debug_info,
        )
        return Stage(
            lambda *values: jax.core.eval_jaxpr(separated(cut), [], *values), inputs, outputs
        )

    def inline(self, callee: Any, arguments: Sequence[Atom]) -> list[Atom]:
        """Appends the equations of a jaxpr, and gives its results."""
        # Variables are renamed because one cached body can be called many times.
        jaxpr = getattr(callee, "jaxpr", callee)
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, getattr(callee, "consts", ()), strict=True):
            names[variable] = core.Var(variable.aval)
            self.constants[names[variable]] = value

        def rename(atoms: Sequence[Atom]) -> list[Atom]:
            return [names[atom] if isinstance(atom, core.Var) else atom for atom in atoms]

        for equation in jaxpr.eqns:
            inputs = rename(equation.invars)
            if _should_open(equation):
                if equation.params.get("differentiated") and equation.params.get("prevent_cse"):
                    # Or the compiler would merge an opened `remat` back into the forward pass.
                    inputs = self.extend(
                        lambda *arrays: jax.lax.optimization_barrier(arrays), inputs
                    )
                outputs = self.inline(
                    equation.params.get("jaxpr", equation.params.get("call_jaxpr")), inputs
                )
            else:
                outputs = [core.Var(variable.aval) for variable in equation.outvars]
                self.equations.append(equation.replace(invars=inputs, outvars=list(outputs)))
            names.update(zip(equation.outvars, outputs, strict=True))
        return rename(jaxpr.outvars)


def variables(atoms: Iterable[Atom]) -> set[core.Var]:
    return {atom for atom in atoms if isinstance(atom, core.Var)}


def _should_open(equation: core.JaxprEqn) -> bool:
    # Opening a custom rule discards it, which matters to whoever differentiates us in turn.
    if equation.primitive in _CUSTOM_CALLS:
        return _holds_product(equation)
    return equation.primitive in _CALLS


def _holds_product(equation: core.JaxprEqn) -> bool:
    return equation.primitive in _PRODUCTS or any(
        _holds_product(inner)
        for jaxpr in core.jaxprs_in_params(equation.params)
        for inner in jaxpr.eqns
    )
