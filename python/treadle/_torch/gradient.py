"""Connects an operator to its backward, by the names of their members."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

from treadle._record import Record
from treadle._torch.functional import Context, Functional
from treadle._torch.schema import extras_of


def _picker(indices: Sequence[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(indices) > 1:
        return itemgetter(*indices)
    # With one index, itemgetter would not return a tuple.
    return itemgetter(slice(indices[0], indices[0] + 1 or None) if indices else slice(0))


class Gradient:
    """Works out once where each argument of the backward comes from.

    The forward call's *values* are its arguments and then its results. A member of the backward
    that matches none of them stops the import.
    """

    def __init__(
        self, record: Record, of_backward: Record, forward: Functional, backward: Functional
    ) -> None:
        inputs = [parameter.name for parameter in forward.parameters]
        results = list(record.results)
        values = [*inputs, *results]

        def place(name: str) -> int:
            if name not in values:
                raise TypeError(f"{backward.name}: {name} matches no member of {record.name}")
            return values.index(name)

        extras = {e.name: e for name in of_backward.results for e in extras_of(of_backward, name)}
        shape_sources = {name for r in of_backward.results.values() for name in r.source_names}
        # By the backward's parameter: the place of a result, or of a value.
        given: dict[str, int] = {}
        saved: dict[str, int] = {}
        copied: dict[str, int] = {}
        derived = {}
        self._filled = []  # The results whose missing gradient is passed as zeros.
        for parameter in backward.parameters:
            name = of_backward.renamed.get(parameter.name, parameter.name)
            if parameter.name in extras:
                extra = extras[parameter.name]
                places = [place(member) for member in extra.of]
                derived[parameter.name] = (extra.derive, places[0], _picker(places))
            elif name.startswith("grad_") and name.removeprefix("grad_") in results:
                given[parameter.name] = index = results.index(name.removeprefix("grad_"))
                if parameter.schema_type == "Tensor" or parameter.name in shape_sources:
                    self._filled.append(index)
            else:
                (saved if parameter.is_tensor else copied)[parameter.name] = place(name)
        # The gradient of an only result is never missing.
        if len(given) == 1 or of_backward.handles_missing:
            self._filled.clear()

        self._name = record.name
        self._backward, self._hook = backward, of_backward.gradients
        self._has_one_gradient = len(of_backward.results) == 1
        self._pick_saved = _picker(list(saved.values()))
        self._pick_copied = _picker(list(copied.values()))
        self._derived = list(derived.values())
        self._kept_only_for = [
            (list(saved).index(name), place(user))
            for name, user in of_backward.kept_only_for.items()
        ]
        self._without_gradient = [i for i in range(len(results)) if i not in given.values()]
        # The backward's arguments, out of the given gradients, the saved tensors and the options.
        kept = [*saved, *copied, *derived]
        self._pick_arguments = _picker(
            [
                given[p.name] if p.name in given else len(results) + kept.index(p.name)
                for p in backward.parameters
            ]
        )
        # The inputs' gradients, out of the backward's results and a None after them.
        targets = [place(name.removeprefix("grad_")) for name in of_backward.results]
        self._pick_gradients = _picker(
            [targets.index(i) if i in targets else -1 for i in range(len(inputs))]
        )
        self._lacking = [
            (i, parameter.name)
            for i, parameter in enumerate(forward.parameters)
            if parameter.is_tensor and i not in targets and parameter.name not in record.constants
        ]
        self._padding = (False,) * len(values)

    def save(self, ctx: Context, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        values, needs = arguments + results, ctx.needs_input_grad + self._padding
        for index, name in self._lacking:
            if needs[index]:
                raise RuntimeError(f"{self._name}: {name} requires grad, but has no gradient")
        if self._without_gradient:
            ctx.mark_non_differentiable(
                *[results[i] for i in self._without_gradient if results[i] is not None]
            )
        saved: Any = self._pick_saved(values)
        for index, user in self._kept_only_for:
            if not needs[user]:
                saved = (*saved[:index], None, *saved[index + 1 :])
        ctx.save_for_backward(*saved)
        options = self._pick_copied(values)
        for derive, first, pick in self._derived:
            options += (derive(needs[first], *pick(values)),)
        ctx.options = options
        if self._filled:
            ctx.outlines = [None if each is None else (each.shape, each.dtype) for each in results]

    def backward(self, ctx: Context, *given: Any) -> Sequence[Any]:
        if self._hook is None:
            results = self._run(ctx, *given)
        else:
            results = self._hook(partial(self._run, ctx), *given)
        return self._pick_gradients((*results, None))

    def _run(self, ctx: Context, *given: Any) -> Sequence[Any]:
        for index in self._filled:
            if given[index] is None and ctx.outlines[index] is not None:
                shape, dtype = ctx.outlines[index]
                used = next(gradient for gradient in given if gradient is not None)
                given = (*given[:index], used.new_zeros(shape, dtype=dtype), *given[index + 1 :])
        arguments = self._pick_arguments(given + ctx.saved_tensors + ctx.options)
        results = self._backward.dispatch(*arguments)
        return (results,) if self._has_one_gradient else results
