"""Opens a `scan`, so that the factors in its body come out of it as more stacked outputs."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from jaxdp.gradients.factors import Left, Matrix
from jaxdp.gradients.layout import Digits, join
from jaxdp.gradients.products import Product
from jaxdp.gradients.program import Atom, Program, Stage
from jaxdp.gradients.recycling import Scan, recycling


class _Output(NamedTuple):
    """What each step gives: `function` of some of the body's values, and of its own row of each
    `given` array.
    """

    atoms: Sequence[Atom]
    function: Callable[..., Any] = lambda value: value
    given: Sequence[core.Var] = ()


class Loop:
    """A scan of `program`.

    Its inputs are constants, carries and stacks, and its outputs carries and stacks.
    """

    def __init__(self, program: Program, equation: core.JaxprEqn) -> None:
        self.body, self._equation = Program.flatten(equation.params["jaxpr"]), equation
        self.length = equation.params["length"]
        self._outputs = [_Output([atom]) for atom in self.body.outputs]
        # JAX's versions record these counts in different ways, but a stack always has one more
        # axis.
        self.carries = _count_unstacked(self.body.outputs, equation.outvars)
        self._first_stack = _count_unstacked(self.body.inputs, equation.invars)
        self.first_carry = self._first_stack - self.carries
        pairs: list[Any] = [*zip(self.body.outputs, equation.outvars, strict=True)][self.carries :]
        pairs += [*zip(self.body.inputs, equation.invars, strict=True)][self._first_stack :]
        self._stacks = {id(inner): outer for inner, outer in pairs}
        self._rows = {id(outer): inner for inner, outer in pairs}
        program.stand_ins[id(equation)] = self.narrowed

    def stacked(self, product: Product, stack: Digits) -> Product:
        """`product` for a weight that has a layer for each step.

        `stack` places the layers in it.
        """
        each = self._at_each_step(product)

        def read(*operands: jax.Array) -> tuple[Left, jax.Array]:
            factors = each.read(*operands)
            return (
                factors
                if product.layers is None
                else jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), factors)
            )

        layout = dataclasses.replace(product.layout, blocks=join([stack, product.layout.blocks]))
        layers = self.length * (product.layers or 1)
        return dataclasses.replace(
            each, layout=layout, layers=layers, read=read, has_layer_per_step=True
        )

    def repeated(self, product: Product) -> Product:
        """`product` for a weight that all steps share: their positions are laid end to end."""
        each, first = self._at_each_step(product), int(product.layers is not None)

        def merge(array: jax.Array, axis: int) -> jax.Array:
            return jax.lax.collapse(jnp.moveaxis(array, 0, axis), axis, axis + 2)

        def read(*operands: jax.Array) -> tuple[Left, jax.Array]:
            left, right = each.read(*operands)
            axis = first + (type(left) is Matrix)  # the other kinds have no axis of blocks
            return jax.tree.map(lambda array: merge(array, axis), left), merge(right, first + 1)

        return dataclasses.replace(
            each, positions=self.length * product.positions, read=read, has_layer_per_step=False
        )

    def _at_each_step(self, product: Product) -> Product:
        whole = product.with_scalars_applied()
        operands = tuple(map(self._stack_of, whole.operands))
        return dataclasses.replace(whole, operands=operands, read=jax.vmap(whole.read))

    def _stack_of(self, atom: Atom) -> Atom:
        """What the forward pass has stacked already, such as a layer's input, is not stacked
        again.
        """
        if id(atom) not in self._stacks:
            self._stacks[id(atom)] = self._add_output(_Output([atom]), atom.aval)
            self._rows[id(self._stacks[id(atom)])] = atom
        return self._stacks[id(atom)]

    def has_stacks(self, atoms: Sequence[Atom]) -> bool:
        """Whether each of these arrays of the outer program has a row for each step."""
        return all(id(atom) in self._rows for atom in atoms)

    def map_rows(
        self, function: Callable[..., Any], stacks: Sequence[Atom], given: Sequence[core.Var] = ()
    ) -> Atom:
        """The stack of `function(*rows of stacks, *rows of given)`.

        It runs in each step, so `stacks` are never held.

        `given` are new inputs of the outer program.
        """
        arrays: list[Atom] = [*stacks, *given]
        rows = [jax.ShapeDtypeStruct(atom.aval.shape[1:], atom.aval.dtype) for atom in arrays]
        output = _Output([self._rows[id(atom)] for atom in stacks], function, given)
        return self._add_output(output, jax.eval_shape(function, *rows))

    def _add_output(self, output: _Output, like: Any) -> Atom:
        self._outputs.append(output)
        self._equation.outvars.append(
            core.Var(jax.core.ShapedArray((self.length, *like.shape), like.dtype))
        )
        return self._equation.outvars[-1]

    def narrowed(self, live: set[core.Var]) -> Stage:
        """The scan without the outputs, and so the products, that nothing reads."""
        inputs, equation = self.body.inputs, self._equation
        kept = {index for index, variable in enumerate(equation.outvars) if variable in live}
        while True:
            outputs = [self._outputs[index] for index in sorted(kept)]
            wanted = [atom for output in outputs for atom in output.atoms]
            needed = self.body.needs(wanted)
            carried = {
                index for index in range(self.carries) if inputs[self.first_carry + index] in needed
            }
            if carried <= kept:
                break
            kept |= carried
        carries = [
            inputs[self.first_carry + index] for index in sorted(kept) if index < self.carries
        ]
        constants, stacks = (
            [variable for variable in part if variable in needed]
            for part in (inputs[: self.first_carry], inputs[self._first_stack :])
        )
        taken = constants + carries + stacks
        given = [variable for output in outputs for variable in output.given]

        def step(
            fixed: list[Any], carry: list[Any], rows: list[Any]
        ) -> tuple[list[Any], list[Any]]:
            known = dict(zip(taken + given, (*fixed, *carry, *rows), strict=True))
            found = iter(self.body.evaluate(wanted, known))
            results = [
                function(
                    *itertools.islice(found, len(atoms)), *(known[variable] for variable in own)
                )
                for atoms, function, own in outputs
            ]
            return results[: len(carries)], results[len(carries) :]

        outer = dict(zip(inputs, equation.invars, strict=True))
        plain = Scan(
            step, {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        )
        scan: Callable[..., Any] = plain
        if jax.default_backend() == "gpu" and not given and not equation.effects:
            is_spare = [
                isinstance(outer[stack], core.Var) and outer[stack] not in live for stack in stacks
            ]
            reads = [self.body.needs(output.atoms) for output in outputs[: len(carries)]]
            scan = recycling(
                plain, is_spare, [[variable in read for variable in taken] for read in reads]
            )

        def run(*values: Any) -> list[jax.Array]:
            first_row = len(constants) + len(carries)
            last, stacked = scan(
                list(values[: len(constants)]),
                list(values[len(constants) : first_row]),
                list(values[first_row:]),
            )
            return last + stacked

        read = [outer[variable] for variable in taken] + given
        return Stage(run, read, [equation.outvars[index] for index in sorted(kept)])


def _count_unstacked(inner: list[Atom], outer: list[Atom]) -> int:
    ranks = ([getattr(atom.aval, "ndim", 0) for atom in atoms] for atoms in (inner, outer))
    return sum(inside == outside for inside, outside in zip(*ranks, strict=True))
