"""Stand-ins for the vendor's PyTorch operators: their names and schemas, with plain PyTorch behind them."""

import contextlib
import sys
import types

import torch

PRE = "Tensor x, Tensor phi, Tensor alpha, Tensor bias"
PRE_BACKWARD = (
    f"Tensor gradHin, Tensor gradHPost, Tensor gradHRes, {PRE}, "
    "Tensor hPre, Tensor hcBeforeNorm, Tensor invRms, Tensor sumOut, Tensor normOut"
)
HC_PRE = "Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base"
HC_OPTIONS = "int hc_mult=4, int hc_sinkhorn_iters=20, float norm_eps=1e-6, float hc_eps=1e-6"

calls = []  # (name, inputs, options) of each kernel that ran


def tensors(count):
    return f"({', '.join(['Tensor'] * count)})"


def sinkhorn(logits, eps, num_iters):
    matrix = logits.softmax(-1) + eps
    for axis in [-2] + [-1, -2] * (num_iters - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + eps)
    return matrix


def inv_rms(x, epsilon=1e-20):
    return (x.float().square().mean((-1, -2))[..., None] + epsilon) ** -0.5


def split(mixes, rsqrt, alpha, bias, x, hc_eps, pre_mix=None):
    n, z = x.shape[-2], mixes * rsqrt
    h_pre = (z[..., :n] * alpha[0] + bias[:n]).sigmoid() + hc_eps
    h_post = 2 * (z[..., n : 2 * n] * alpha[1] + bias[n : 2 * n]).sigmoid()
    if len(alpha) == 2:
        logits = z.new_zeros(*z.shape[:-1], n, n)
    else:
        logits = (z[..., 2 * n :] * alpha[2] + bias[2 * n :]).unflatten(-1, (n, n))
    h_in = torch.einsum("...n,...nd->...d", h_pre if pre_mix is None else pre_mix, x.float())
    return h_in.to(x.dtype), h_post, logits, h_pre


def mhc_pre(x, phi, alpha, bias, gamma=None, norm_eps=1e-6, hc_eps=1e-6, out_flag=0, inner_precise=0):
    calls.append(("mhc_pre", (x,), {"out_flag": out_flag}))
    mixes, rsqrt = (x.float() if gamma is None else x * gamma).flatten(-2) @ phi.T, inv_rms(x, norm_eps)
    h_in, h_post, logits, h_pre = split(mixes, rsqrt, alpha, bias, x, hc_eps)
    return h_in, h_post, logits, rsqrt[..., 0], mixes, h_pre


def mhc_sinkhorn(x, eps=1e-6, num_iters=20, out_flag=0):
    return sinkhorn(x, eps, num_iters), x.new_empty(1), x.new_empty(1)


def post(x, h_res, h_out, h_post):
    calls.append(("mhc_post", (x, h_res, h_out, h_post), {}))
    mixed = x.float() if h_res is None else torch.einsum("...ji,...jd->...id", h_res, x.float())
    return (mixed + h_post[..., None] * h_out[..., None, :]).to(x.dtype)


def hc_pre(x, phi, alpha, bias, pre_mix=None, hc_mult=4, hc_sinkhorn_iters=20, norm_eps=1e-6, hc_eps=1e-6):
    mixes = x.float().flatten(-2) @ phi.T
    h_in, h_post, logits, h_pre = split(mixes, inv_rms(x, norm_eps), alpha, bias, x, hc_eps, pre_mix)
    return h_in, h_post, sinkhorn(logits, hc_eps, hc_sinkhorn_iters), h_pre


def hc_pre_sinkhorn(mixes, rsqrt, alpha, bias, x, hc_mult=4, num_iters=20, hc_eps=1e-5):
    h_in, h_post, logits, _ = split(mixes, rsqrt, alpha, bias, x, hc_eps)
    return h_in, h_post, sinkhorn(logits, hc_eps, num_iters)


def pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, out_flag, pre_mix=None, enable_hf32=True):
    calls.append(("mhc_pre_sinkhorn", (x,), {"out_flag": out_flag, "enable_hf32": enable_hf32}))
    h_in, h_post, h_res, h_pre = hc_pre(x, phi, alpha, bias, pre_mix, hc_mult, num_iters, norm_eps, hc_eps)
    kept = [phi.new_empty(0) for _ in range(4)]
    if out_flag:  # of Sinkhorn's steps, only the shapes are right
        sums, matrices = (tensor.new_zeros(2 * num_iters, *tensor.shape) for tensor in (h_pre, h_res))
        kept = [x.float().flatten(-2) @ phi.T, inv_rms(x, norm_eps), sums, matrices]
    return h_in, h_post, h_res.flatten(-2), h_pre, *kept


def pre_sinkhorn_backward(*tensors, pre_mix=None, grad_pre=None, hc_eps=1e-6, enable_hf32=True):
    """Like the vendor's, it is not told norm_eps or num_iters, so it depends on what the forward pass kept."""
    calls.append(("mhc_pre_sinkhorn_backward", tensors, {"enable_hf32": enable_hf32}))
    grad_h_in, grad_h_post, grad_h_res, x, phi, alpha, bias, h_pre, mixes, rsqrt, sums, matrices = tensors
    assert all(tensor.is_contiguous() for tensor in tensors)
    assert (pre_mix is None) == (grad_pre is None)
    assert matrices.shape == (*sums.shape, x.shape[-2]) == (len(sums), *h_pre.shape, x.shape[-2])

    def gates(mixes, rsqrt, alpha, bias):
        _, h_post, logits, h_pre = split(mixes, rsqrt, alpha, bias, x, hc_eps)
        return h_pre, h_post, sinkhorn(logits, hc_eps, len(sums) // 2).flatten(-2)

    grad_read = torch.einsum("...d,...nd->...n", grad_h_in.float(), x.float())
    pull_back = torch.func.vjp(gates, mixes, rsqrt, alpha, bias)[1]
    grad_h_pre = grad_read if pre_mix is None else grad_pre
    grad_mixes, grad_rsqrt, grad_alpha, grad_bias = pull_back((grad_h_pre, grad_h_post, grad_h_res))
    flat = x.float().flatten(-2)
    grad_flat = grad_mixes @ phi - grad_rsqrt * rsqrt**3 * flat / flat.shape[-1]
    grad_x = grad_flat.view(x.shape) + (h_pre if pre_mix is None else pre_mix)[..., None] * grad_h_in[..., None, :]
    grad_phi = torch.einsum("bsm,bsk->mk", grad_mixes, flat)
    return grad_x.to(x.dtype), grad_phi, grad_alpha, grad_bias, phi.new_empty(0) if pre_mix is None else grad_read


def post_backward(grad_y, x, h_res, h_out, h_post):
    calls.append(("mhc_post_backward", (grad_y, x, h_res, h_out, h_post), {}))
    assert all(tensor.is_contiguous() for tensor in calls[-1][1])
    wide = grad_y.float()
    return (
        torch.einsum("bsji,bsid->bsjd", h_res, wide).to(x.dtype),
        torch.einsum("bsjd,bsid->bsji", x.float(), wide),
        torch.einsum("bsi,bsid->bsd", h_post, wide).to(x.dtype),
        torch.einsum("bsd,bsid->bsi", h_out.float(), wide),
    )


TORCH_NPU = {
    f"npu_mhc_pre({PRE}, *, Tensor? gamma=None, float norm_eps=1e-6, float hc_eps=1e-6, int out_flag=0, "
    f"int inner_precise=0) -> {tensors(6)}": mhc_pre,
    f"npu_mhc_sinkhorn(Tensor x, *, float eps=1e-6, SymInt num_iters=20, int out_flag=0) -> {tensors(3)}": mhc_sinkhorn,
    "npu_mhc_post(Tensor x, Tensor? h_res, Tensor h_out, Tensor h_post) -> Tensor": post,
}
OPERATORS = {
    "npu": TORCH_NPU,
    "cann_ops_transformer": {
        f"mhc_pre_sinkhorn({PRE}, int hcMult, int numIters, float hcEps, float normEps, bool outFlag, *, "
        f"Tensor? pre_mix=None, bool enable_hf32=True) -> {tensors(8)}": pre_sinkhorn,
        "mhc_post(Tensor x, Tensor? hRes, Tensor hOut, Tensor hPost) -> Tensor": post,
        f"mhc_pre_sinkhorn_backward({PRE_BACKWARD}, float hcEps) -> {tensors(4)}": (
            lambda *arguments: pre_sinkhorn_backward(*arguments[:-1], hc_eps=arguments[-1])[:4]
        ),
        f"mhc_pre_sinkhorn_backward_v2({PRE_BACKWARD}, *, Tensor? pre_mix=None, Tensor? grad_pre=None, "
        f"float hc_eps=1e-6, bool enable_hf32=True) -> {tensors(5)}": pre_sinkhorn_backward,
        "mhc_post_backward(Tensor gradOutput, Tensor x, Tensor? hRes, Tensor hOut, Tensor hPost) -> "
        f"{tensors(4)}": post_backward,
    },
    "custom": {
        f"npu_hc_pre({HC_PRE}, *, {HC_OPTIONS}) -> {tensors(3)}": lambda *inputs, **options: hc_pre(*inputs, **options)[
            :3
        ],
        f"npu_hc_pre_v2({HC_PRE}, Tensor? pre_mix=None, *, {HC_OPTIONS}) -> {tensors(4)}": hc_pre,
        "npu_hc_pre_inv_rms(Tensor x, *, float epsilon=1e-20) -> Tensor": inv_rms,
        "npu_hc_pre_sinkhorn(Tensor mixes, Tensor rsqrt, Tensor hc_scale, Tensor hc_base, Tensor x, int hc_mult=4, "
        f"int hc_sinkhorn_iters=20, float hc_eps=1e-5) -> {tensors(3)}": hc_pre_sinkhorn,
        "npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb) -> Tensor": (
            lambda x, residual, gate, comb: post(residual, comb, x, gate)
        ),
    },
    "_C_ascend": {
        f"npu_hc_pre_v2({HC_PRE}, int hc_mult, int hc_sinkhorn_iters, float norm_eps, float hc_eps) -> {tensors(3)}": (
            lambda *arguments: hc_pre(*arguments[:4], None, *arguments[4:])[:3]
        ),
        "npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb, float? novelty=None) -> Tensor": None,
    },
}


def mhc_pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps=1e-6, norm_eps=1e-6, *, pre_mix=None):
    """Like cann_ops_transformer's, it goes around torch.ops and cannot be traced."""
    x.data_ptr()
    needs_gradient = any(tensor is not None and tensor.requires_grad for tensor in (x, phi, alpha, bias, pre_mix))
    results = pre_sinkhorn(x, phi, alpha, bias, hc_mult, num_iters, hc_eps, norm_eps, needs_gradient, pre_mix)
    return results[: 4 if needs_gradient and pre_mix is not None else 3]


def mhc_post(x, h_res, h_out, h_post):
    x.data_ptr()
    return post(x, h_res, h_out, h_post)


def in_revision(signature, revision):
    """The package at first had no premix. It then gained `enable_hf32` with it, and last dropped that argument."""
    options = ", *, Tensor? pre_mix=None, bool enable_hf32=True"
    if revision == "first":
        return None if "_backward_v2(" in signature else signature.replace(options, "")
    return signature.replace(options, ", Tensor? pre_mix=None") if revision == "last" else signature


@contextlib.contextmanager
def installed(revision="middle"):
    """Registers the operators, and makes this module cann_ops_transformer.ops."""
    modules = {"cann_ops_transformer": types.ModuleType("stand-in"), "cann_ops_transformer.ops": sys.modules[__name__]}
    with contextlib.ExitStack() as undo:
        for namespace, operators in OPERATORS.items():
            library = undo.enter_context(torch.library._scoped_library(namespace, "FRAGMENT"))
            for signature, kernel in operators.items():
                if declared := in_revision(signature, revision):
                    library.impl(library.define(declared), kernel or post, "CompositeExplicitAutograd")
        for name, module in modules.items():
            sys.modules[name] = module
            undo.callback(sys.modules.pop, name)
        yield
