"""An operator that returns new tensors, defined once for eager autograd and for torch.ops."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from treadle import _native, _policy
from treadle._arrays import is_numpy_or_cupy
from treadle._providers import reports_on
from treadle._record import Arguments
from treadle._torch.library import register
from treadle._torch.schema import POLICY, PROVIDER, Parameter

Context: TypeAlias = Any
# Takes the schema's arguments but the policy, less any that have their default, and
# returns a tuple of the results.
Compute: TypeAlias = Callable[[Arguments], tuple[Any, ...]]


def bare_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its costly Python, which serves only torch.func's transforms."""
    return super(torch.autograd.Function, function).apply


def provider_for_backward(op: str, device: torch.device, forced: str) -> str | None:
    """A provider that was forced on the forward call may lack the backward."""
    for report in reports_on(op, device):
        if report.provider == forced.strip().lower() and report.verdict in ("available", "denied"):
            return forced
    return None


class Functional:
    """`compute` allocates the results and runs the operator; `allocate` only does the first.

    Until `differentiate` is called, asking for the gradient is an error.
    """

    def __init__(
        self,
        name: str,
        parameters: Sequence[Parameter],
        results: Sequence[str],
        compute: Compute,
        allocate: Compute,
    ) -> None:
        self.name = name
        self.parameters = tuple(parameters)
        self._names = tuple(parameter.name for parameter in parameters)
        self._defaults = tuple(parameter.default for parameter in parameters)
        # Those after the policy, which the callers below do not know.
        self._appended = self._defaults[self.parameters.index(POLICY) + 1 :]
        self._has_one_result = len(results) == 1
        self._compute, self._allocate = compute, allocate
        self._save: Callable[..., None] | None = None
        self._backward: Callable[..., Sequence[Any]] | None = None

        self._overload = register(name, parameters, results, self._kernel, self._fake_kernel)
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
        """Takes `save(ctx, arguments, results)` and `backward(ctx, *gradients)`.

        The second returns the gradients of the leading arguments. A gradient that it is given may
        be None, but never all of them.
        """
        self._save, self._backward = save, backward

    def __call__(self, *arguments: Any) -> Any:
        """Takes the schema's arguments up to the provider."""
        return self.dispatch(*arguments, _policy.thread.policy, *self._appended)

    def after(self, ctx: Context, *arguments: Any) -> Any:
        """Calls this in a backward pass. `ctx.choice` is the forward's provider and policy."""
        return self.dispatch(*arguments, *ctx.choice, *self._appended)

    def dispatch(self, *arguments: Any) -> Any:
        """Takes the schema's arguments, and returns what torch.ops would."""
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
        for parameter, argument in zip(self.parameters, arguments, strict=False):
            if parameter.is_tensor and is_numpy_or_cupy(argument):
                raise TypeError(
                    f"{self.name}: {parameter.name} is a {type(argument).__name__}; "
                    "expected a torch tensor, since another argument requires grad"
                ) from None

    def _kernel(self, *arguments: Any) -> Any:
        named = dict(zip(self._names, arguments))  # noqa: B905, as trailing ones may be left out
        policy = named.pop("policy", None)
        if policy is None:
            results = self._compute(named)
        else:
            with _policy.applied(policy):
                results = self._compute(named)
        return results[0] if self._has_one_result else results

    def _fake_kernel(self, *arguments: Any) -> Any:
        named = dict(zip(self._names, arguments + self._defaults[len(arguments) :], strict=True))
        del named["policy"]
        results = self._allocate(named)
        return results[0] if self._has_one_result else results

    def _forward(self, ctx: Context, *arguments: Any) -> Any:
        result = self._kernel(*arguments)
        self._set_up(ctx, arguments, result)
        return result

    def _set_up(self, ctx: Context, inputs: tuple[Any, ...], output: Any) -> None:
        """`inputs` has every argument of the schema."""
        ctx.set_materialize_grads(False)
        if self._save is not None:
            self._save(ctx, inputs, (output,) if self._has_one_result else output)

    def _gradients(self, ctx: Context, *given: Any) -> tuple[Any, ...]:
        if self._backward is None:
            raise RuntimeError(
                f"{self.name.removesuffix('_backward')} has no double backward: "
                "its gradient cannot be differentiated"
            )
        nones = (None,) * len(ctx.needs_input_grad)
        for gradient in given:
            if gradient is not None:
                return (*self._backward(ctx, *given), *nones)[: len(nones)]
        return nones


def functional_of(
    name: str,
    schema: str,
    results: list[str],
    compute: Callable[..., Any],
    allocate: Callable[..., Any],
) -> Functional:
    """For a step that is no operator of the C library. Both functions take `schema` by name."""
    parameters = [Parameter(kind, each) for kind, each in map(str.split, schema.split(","))]
    return Functional(
        name,
        [*parameters, PROVIDER, POLICY],
        results,
        lambda arguments: compute(**arguments),
        lambda arguments: allocate(**arguments),
    )
