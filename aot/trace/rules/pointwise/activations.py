"""Activation functions, and those of their gradients that torch does not decompose."""

import math

from aot.ir.expr import Expr, apply, fma, select
from aot.ir.index import ONE
from aot.ir.ops import Op
from aot.trace.rules.build import Operand, elementwise, pointwise, wrap_dim
from aot.trace.rules.movement.views import reshape, window
from aot.trace.rules.pointwise.arithmetic import clamp, larger, smaller
from aot.trace.rules.pointwise.special import exp, log1p, sigmoid
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.view import View

pointwise("relu", exact=True)(lambda x: larger(x, 0))
pointwise("silu")(lambda x: x / (1 + exp(-x)))
pointwise("leaky_relu", "_prelu_kernel")(lambda x, slope: select(x > 0, x, x * slope))
pointwise("hardsigmoid")(lambda x: clamp(x + 3, 0, 6) / 6)
pointwise("hardswish")(lambda x: x * clamp(x + 3, 0, 6) / 6)
pointwise("mish")(lambda x: x * apply(Op.TANH, log1p(exp(x))))
pointwise("celu")(lambda x, alpha: select(x < 0, alpha * apply(Op.EXPM1, x / alpha), x))
pointwise("hardshrink", exact=True)(lambda x, limit: select(abs(x) <= limit, 0, x))
pointwise("softshrink")(lambda x, limit: x - clamp(x, -limit, limit))


@rule("threshold")
def _threshold(step: Step, x: View, at: Operand, value: Operand, kept: View | None = None) -> View:
    """Eager does not round the threshold to 16 bits."""

    def chosen(x: Expr, at: Expr, value: Expr, kept: Expr) -> Expr:
        return select(x <= at, value, kept)

    dtypes = [step.dtype, step.working, step.dtype, step.dtype]
    return elementwise(step, chosen, x, at, value, kept or x, dtypes=dtypes).typed(step.dtype)


@pointwise("gelu")
def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 is sigmoid(2 * u), which does not cancel
        scale = -2 * math.sqrt(2 / math.pi)
        return x / (1 + exp(x * fma(x * x, scale * 0.044715, scale)))
    return x * 0.5 * (1 + apply(Op.ERF, x * math.sqrt(0.5)))


@pointwise("elu")
def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return select(x < 0, apply(Op.EXPM1, x * input_scale) * (alpha * scale), x * scale)


@pointwise("softplus")
def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@pointwise("log_sigmoid")
def log_sigmoid(x: Expr) -> Expr:
    return smaller(x, 0) - log1p(exp(-abs(x)))


@rule("prelu")
def _prelu(step: Step, x: View, weight: View) -> View:
    channels = weight.shape[0] if weight.rank else ONE
    if x.rank < 2:
        step.path.require_equal([channels], [1])
    slope = reshape(weight, [channels, *[1] * (x.rank - 2)] if x.rank > 1 else [])
    return elementwise(step, lambda x, slope: select(x > 0, x, x * slope), x, slope)


@rule("glu")
def _glu(step: Step, x: View, dim: int) -> View:
    dim = wrap_dim(dim, x.rank)
    half = x.shape[dim] // 2
    step.path.require_equal([half * 2], [x.shape[dim]])
    halves = window(x, dim, 0, half), window(x, dim, half, half)
    return elementwise(step, lambda value, gate: value / (1 + exp(-gate)), *halves)


pointwise("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
pointwise("tanh_backward")(lambda grad, y: grad * (1 - y * y))
pointwise("silu_backward")(lambda grad, x: grad * sigmoid(x) * (1 + x * (1 - sigmoid(x))))
rule("threshold_backward")(lambda step, grad, x, at: _threshold(step, x, at, 0, grad))
pointwise("hardshrink_backward", "softshrink_backward", exact=True)(
    lambda grad, x, limit: select(abs(x) <= limit, 0, grad)
)
