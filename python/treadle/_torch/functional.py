"""An operator that returns new tensors, defined once for eager autograd and for torch.ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch

from treadle import _native, _policy
from treadle._arrays import is_numpy_or_cupy
from treadle._providers import reports_on
from treadle._torch.library import OPERATORS, register
from treadle._torch.tensors import deliver, dtype_of, records
from treadle._torch.writers import writers

# Calls an operator by its name and members. While shapes are traced it does nothing.
Run: TypeAlias = Callable[..., None]
Context: TypeAlias = Any


def _run(name: str, *members: Any) -> None:
    OPERATORS[name](*members)


def _run_on(provider: str, name: str, *members: Any) -> None:
    # A provider that was forced on the forward call may lack the backward.
    if name.endswith("_backward"):
        able = ("available", "denied")
        reports = reports_on(name, members[0].device)
        if not any(r.provider == provider.strip().lower() and r.verdict in able for r in reports):
            return _run(name, *members)
    return OPERATORS[name](*members, provider)


def _skip(name: str, *members: Any) -> None:
    pass


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its costly Python, which serves only torch.func's transforms."""
    return super(torch.autograd.Function, function).apply


class Functional:
    """`compute(run, *arguments)` allocates the results and calls the operator.

    The schema lists tensors first. A provider and a policy are appended to it. Until
    `differentiate` is called, asking for the gradient is an error.
    """

    def __init__(self, name: str, parameters: str, results: str, compute: Callable[..., Any]):
        self._name = name
        self._compute = compute
        self._parameters = [each.split() for each in parameters.split(",")]
        self._arity = len(self._parameters)
        self._save: Callable[..., None] | None = None
        self._backward: Callable[..., Sequence[Any]] | None = None
        self._writer = writers.get(name)

        schema = f"({parameters}, str? provider=None, str? policy=None) -> {results}"
        self._overload = register(name, schema, self._kernel, self._fake_kernel)
        torch.library.register_autograd(self._overload, self._gradients, setup_context=self._set_up)
        # The same, without the dispatcher's cost.
        methods = {
            "forward": staticmethod(self._forward),
            "backward": staticmethod(self._gradients),
        }
        title = "Treadle" + name.title().replace("_", "")
        self._function: Any = type(title, (torch.autograd.Function,), methods)
        self._apply = bare_apply(self._function)

    def differentiate(
        self, save: Callable[..., None], backward: Callable[..., Sequence[Any]]
    ) -> None:
        """Takes `save(ctx, result, *arguments)` and `backward(ctx, *gradients)`.

        The second returns the gradients of the leading arguments. A gradient that it is given may
        be None, but never all of them.
        """
        self._save, self._backward = save, backward

    def __call__(self, *arguments: Any) -> Any:
        """Takes the schema's arguments, then the provider."""
        return self._dispatch(*arguments, _policy.thread.policy)

    def after(self, ctx: Context, *arguments: Any) -> Any:
        """Calls this in a backward pass, with the provider and the policy of the forward call."""
        return self._dispatch(*arguments, *ctx.choice)

    def into(
        self, out: Any, inputs: Sequence[Any], options: Sequence[Any], provider: str | None
    ) -> Any:
        """Calls an operator whose members are its inputs, an optional `out`, and its options."""
        if out is None or self._writer is None or records(*inputs, out):
            if out is not None and self._writer is not None:
                self._writer.check(*inputs, out, *options, provider)
            result = self(*inputs, *options, dtype_of(out), provider)
            return result if out is None else deliver(self._name, (result,), out=out)[0]
        self._writer(*inputs, out, *options, provider)
        return out

    def _dispatch(self, *arguments: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            route = _native.route(*arguments)
            if route == _native.DIRECT:
                return self._kernel(*arguments)
            if route == _native.AUTOGRAD:
                if torch._C._are_functorch_transforms_active():
                    return self._function.apply(*arguments)  # It raises torch's own error.
                try:
                    return self._apply(*arguments)
                except (TypeError, AttributeError):
                    self._refuse_other_arrays(arguments)
                    raise
        return self._overload(*arguments)

    def _refuse_other_arrays(self, arguments: Sequence[Any]) -> None:
        """The operators take any mix of frameworks, but autograd does not."""
        for (kind, name), argument in zip(self._parameters, arguments, strict=False):
            if kind.startswith("Tensor") and is_numpy_or_cupy(argument):
                raise TypeError(
                    f"{self._name}: {name} is a {type(argument).__name__}; "
                    "expected a torch tensor, since another argument requires grad"
                ) from None

    def _kernel(self, *arguments: Any) -> Any:
        # The dispatcher leaves out trailing arguments that have their default.
        provider, policy = (*arguments[self._arity :], None, None)[:2]
        run = _run if provider is None else partial(_run_on, provider)
        if policy is None:
            return self._compute(run, *arguments[: self._arity])
        with _policy.applied(policy):
            return self._compute(run, *arguments[: self._arity])

    def _fake_kernel(self, *arguments: Any) -> Any:
        return self._compute(_skip, *arguments[: self._arity])

    def _forward(self, ctx: Context, *arguments: Any) -> Any:
        result = self._kernel(*arguments)
        self._set_up(ctx, arguments, result)
        return result

    def _set_up(self, ctx: Context, inputs: Sequence[Any], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.choice = inputs[self._arity :]
        if self._save is not None:
            self._save(ctx, output, *inputs[: self._arity])

    def _gradients(self, ctx: Context, *given: Any) -> tuple[Any, ...]:
        if self._backward is None:
            raise RuntimeError(
                f"{self._name.removesuffix('_backward')} has no double backward: "
                "its gradient cannot be differentiated"
            )
        gradients: Sequence[Any] = ()
        if any(gradient is not None for gradient in given):
            gradients = self._backward(ctx, *given)
        return (*gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients)))


def functional(parameters: str, results: str) -> Callable[[Callable[..., Any]], Functional]:
    """Makes a Functional of its `compute`, under that function's name."""
    return lambda compute: Functional(compute.__name__, parameters, results, compute)
