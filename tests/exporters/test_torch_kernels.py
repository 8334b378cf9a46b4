"""Our CPU kernels under PyTorch: that they run, their gradients, and all that must work as it does on the formulas."""

import collections
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import mhc_onnx
from mhc_exporters.ops import native
from mhc_graph_ops.ops import schema
from mhc_onnx import MhcError
from mhc_onnx.torch import mhc_post, mhc_pre_sinkhorn
from support.torch_cases import FUNCTIONS, as_list, random_block, random_tensors

each_operator = pytest.mark.parametrize("operator", FUNCTIONS, ids=lambda operator: operator.name)


@pytest.fixture
def kernel_calls(monkeypatch):
    counts = collections.Counter()
    call = native.Plan.call

    def counted(plan, tensors):
        counts["backward" if "Backward" in plan.kernel.__name__ else "forward"] += 1
        call(plan, tensors)

    monkeypatch.setattr(native.Plan, "call", counted)
    return counts


@pytest.fixture
def set_threads():
    earlier = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(earlier)


def gradients(function, tensors, wanted=None, **attributes):
    """Of a fixed random weighting of the outputs. Every type holds the weights exactly."""
    tensors = [tensor.detach().requires_grad_(wanted in (None, index)) for index, tensor in enumerate(tensors)]
    outputs = as_list(function(*tensors, **attributes))
    generator = torch.Generator().manual_seed(0)
    weights = [torch.randint(-64, 64, output.shape, generator=generator) / 32 for output in outputs]
    loss = sum((output * weight).sum() for output, weight in zip(outputs, weights, strict=True))
    return torch.autograd.grad(loss, [tensor for tensor in tensors if tensor.requires_grad])


def assert_close(results, expected, tolerance=1e-4):
    """Within `tolerance` of each tensor's largest value, and then one rounding to a 16-bit type."""
    for got, want in zip(results, expected, strict=True):
        largest = want.abs().max().item() if want.numel() else 0
        rounding = torch.finfo(got.dtype).eps / 2 if got.element_size() == 2 else 0
        torch.testing.assert_close(got.double(), want.double(), rtol=rounding, atol=tolerance * largest)


def assert_gradients_accurate(operator, tensors, **attributes):
    exact = gradients(FUNCTIONS[operator], [tensor.double() for tensor in tensors], **attributes)
    assert_close(gradients(FUNCTIONS[operator], tensors, **attributes), exact)


def on_both(outcome):
    """Compares a block's outcome in float32 with that in float64, where the formulas serve."""
    block = random_block(num_iters=2)
    x = torch.randn(3, 2, 4, 8)
    assert_close(outcome(block, x), outcome(block.double(), x.double()))


@each_operator
@pytest.mark.parametrize("isa", mhc_onnx.available_instruction_sets())
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_gradients_agree_with_float64_autograd(operator, isa, dtype, monkeypatch, kernel_calls):
    monkeypatch.setenv("MHC_ONNX_ISA", isa)
    for shape in [(3, 11, 4, 1061), (0, 4, 8), (1, 4, 64)]:
        assert_gradients_accurate(operator, random_tensors(operator, shape, dtype))
    assert kernel_calls == {"forward": 3, "backward": 3}


@pytest.mark.parametrize("streams", [1, 3, 16])
@pytest.mark.parametrize("hc_eps", [0.0, 0.01])
def test_gradients_follow_the_attributes(streams, hc_eps):
    tensors = random_tensors(schema.PRE_SINKHORN, (5, streams, 37))
    assert_gradients_accurate(schema.PRE_SINKHORN, tensors, hc_mult=streams, num_iters=3, hc_eps=hc_eps, norm_eps=0.5)
    assert_gradients_accurate(schema.POST, random_tensors(schema.POST, (5, streams, 37)))


@pytest.mark.parametrize("hc_eps", [0.0, 1e-6])
@pytest.mark.parametrize("scale", [10, 70])  # 70 is the vendor's example, whose phi is standard normal
def test_gradients_on_sharp_logits(scale, hc_eps):
    x, phi, alpha, bias = random_tensors(schema.PRE_SINKHORN, (64, 4, 1280))
    assert_gradients_accurate(schema.PRE_SINKHORN, [x, phi * scale, alpha, bias], hc_eps=hc_eps)


@each_operator
def test_each_gradient_is_the_same_when_it_alone_is_wanted(operator):
    tensors = random_tensors(operator)
    for index, expected in enumerate(gradients(FUNCTIONS[operator], tensors)):
        assert torch.equal(gradients(FUNCTIONS[operator], tensors, wanted=index)[0], expected)


@each_operator
@pytest.mark.parametrize("tokens", [1, 140])
def test_bits_do_not_depend_on_the_threads(operator, tokens, set_threads):
    tensors = random_tensors(operator, (tokens, 4, 2048))
    outcomes = []
    for threads in (1, 2, 2, 3):
        set_threads(threads)
        outcomes.append([*as_list(FUNCTIONS[operator](*tensors)), *gradients(FUNCTIONS[operator], tensors)])
    assert all(all(map(torch.equal, outcomes[0], outcome)) for outcome in outcomes)


def plain_pair(x, read):
    h_in, h_post, h_res = read(x)
    return mhc_post(x, h_res, h_in.sin(), h_post)


def two_posts(x, read):
    h_in, h_post, h_res = read(x)
    return mhc_post(x, h_res, h_in, h_post) * mhc_post(x, h_res, h_in.cos(), h_post)


def other_streams(x, read):
    h_in, h_post, h_res = read(x)
    return mhc_post(x.flip(-1), h_res, h_in, h_post)


def another_output_of_the_same_node(x, read):
    first, second = torch.stack([x, x.square()]).unbind()
    h_in, h_post, h_res = read(first)
    return mhc_post(second, h_res, h_in, h_post)


def detached_for_pre(x, read):
    h_in, h_post, h_res = read(x.detach())
    return mhc_post(x, h_res, h_in, h_post)


def detached_for_post(x, read):
    h_in, h_post, h_res = read(x)
    return mhc_post(x.detach(), h_res, h_in, h_post)


def detached_gates(x, read):
    h_in, h_post, h_res = read(x)
    return mhc_post(x, h_res.detach(), h_in.detach(), h_post.detach_())


def unused_post(x, read):
    h_in, h_post, h_res = read(x)
    mhc_post(x, h_res, h_in, h_post)
    return h_in


def a_view_made_without_gradients(x, read):
    with torch.no_grad():
        view = x[:5]
    return plain_pair(view, read)


def edited_between(x, read):
    x = x.clone()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        h_in, h_post, h_res = read(x)
    return mhc_post(x.mul_(3), h_res, h_in, h_post)


@pytest.mark.parametrize(
    "use",
    [
        plain_pair,
        two_posts,
        other_streams,
        another_output_of_the_same_node,
        detached_for_pre,
        detached_for_post,
        detached_gates,
        unused_post,
        a_view_made_without_gradients,
        edited_between,
    ],
)
def test_x_gets_the_gradients_of_pre_and_post_once_each(use):
    def outcome(x, phi, alpha, bias):
        y = use(x.requires_grad_(), lambda streams: mhc_pre_sinkhorn(streams, phi.requires_grad_(), alpha, bias))
        # A pass that stops short of x must leave nothing behind for the next.
        torch.autograd.grad(y.sum(), phi, retain_graph=True, allow_unused=True)
        return torch.autograd.grad(y.square().sum(), [x, phi], materialize_grads=True)

    tensors = random_tensors(schema.PRE_SINKHORN, (13, 4, 70))
    assert_close(outcome(*map(torch.clone, tensors)), outcome(*(tensor.double() for tensor in tensors)))


@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_pair_adds_its_two_gradients_of_x_within_the_kernel(is_leaf):
    x, *weights = random_tensors(schema.PRE_SINKHORN)
    x.requires_grad_()
    y = plain_pair(x if is_leaf else -x, lambda streams: mhc_pre_sinkhorn(streams, *weights))
    with torch.autograd.profiler.profile(record_shapes=True) as profile:
        y.sum().backward()
    additions = [event for event in profile.function_events if event.name in ("aten::add", "aten::add_")]
    assert "mhc::cpu_post_backward" in {event.name for event in profile.function_events}
    assert [event for event in additions if event.input_shapes[0] == list(x.shape)] == []


def test_a_pre_without_its_post_is_freed_at_once():
    x, *weights = random_tensors(schema.PRE_SINKHORN)
    streams = -x.requires_grad_()
    reference = weakref.ref(streams)
    outputs = mhc_pre_sinkhorn(streams, *weights)
    del streams, outputs
    assert reference() is None


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_weight_whose_memory_was_released_is_refused(needs_gradient):
    x, phi, alpha, bias = (tensor.clone() for tensor in random_tensors(schema.PRE_SINKHORN))
    phi.untyped_storage().resize_(0)  # as FSDP does between uses
    with pytest.raises(MhcError, match="no memory"):
        mhc_pre_sinkhorn(x.requires_grad_(needs_gradient), phi, alpha, bias)


def test_little_more_than_x_is_kept_for_the_backward_pass():
    x, *weights = (
        tensor.requires_grad_() for tensor in random_tensors(schema.PRE_SINKHORN, (256, 4, 256), torch.bfloat16)
    )
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.setdefault(t.data_ptr(), t), lambda t: t):
        h_in, h_post, h_res = mhc_pre_sinkhorn(x, *weights)
        mhc_post(x, h_res, h_in, h_post)
    assert x.nbytes < sum(tensor.nbytes for tensor in kept.values()) - weights[0].nbytes < 1.4 * x.nbytes


@pytest.mark.parametrize("view", [lambda phi: phi.data, lambda phi: phi.detach().numpy()], ids=["data", "numpy"])
def test_an_unrecorded_edit_of_phi_takes_effect(view):
    block = random_block()
    x = torch.randn(1, 4, 8)
    with torch.no_grad():
        before = block(x)
        view(block.phi)[:] *= -1
        assert_close([block(x)], [block.double()(x.double())])
        assert not torch.allclose(block(x.double()).float(), before, atol=1e-3)


@pytest.mark.parametrize("name", ["x", "phi"])
def test_a_tensor_that_shrinks_before_the_backward_pass_is_refused(name):
    x, phi, alpha, bias = random_tensors(schema.PRE_SINKHORN)
    h_in = mhc_pre_sinkhorn(x, phi, alpha, bias.requires_grad_())[0]
    tensor = x if name == "x" else phi
    tensor.data = tensor[:1].clone()
    with pytest.raises(MhcError, match=name):
        h_in.sum().backward()


def test_an_unknown_instruction_set_is_named(monkeypatch):
    monkeypatch.setenv("MHC_ONNX_ISA", "sse9")
    with pytest.raises(MhcError, match="MHC_ONNX_ISA is 'sse9'"):
        mhc_post(*random_tensors(schema.POST))


@each_operator
def test_strided_inputs_give_the_same_bits(operator):
    tensors = random_tensors(operator)
    strided = [torch.stack([tensor, -tensor], -1)[..., 0] for tensor in tensors]
    assert all(map(torch.equal, *(as_list(FUNCTIONS[operator](*inputs)) for inputs in (tensors, strided))))
    assert all(map(torch.equal, *(gradients(FUNCTIONS[operator], inputs) for inputs in (tensors, strided))))


def test_a_view_whose_sign_is_still_to_be_applied():
    x, h_res, h_out, h_post = random_tensors(schema.POST, (1, 1, 8))
    lazily_negated = torch.complex(h_post, h_post).conj().imag
    assert torch.equal(mhc_post(x, h_res, h_out, lazily_negated), mhc_post(x, h_res, h_out, -h_post))


def test_double_backward():
    def outcome(block, x):
        x = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(block(x).square().sum(), x, create_graph=True)
        return first, *torch.autograd.grad(first.square().sum(), [x, *block.parameters()])

    on_both(outcome)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_function_transforms():
    on_both(lambda block, x: [torch.vmap(block)(x)])
    on_both(lambda block, x: [torch.vmap(torch.func.grad(lambda row: block(row).square().sum()))(x)])
    on_both(lambda block, x: [torch.autograd.functional.jacobian(block, x[0, :1], vectorize=True)])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_autograd():
    def outcome(block, x):
        with torch.no_grad(), forward_ad.dual_level():
            return forward_ad.unpack_dual(block(forward_ad.make_dual(x, x.flip(0))))

    on_both(outcome)


def test_inference_mode_wins_over_enable_grad():
    with torch.inference_mode(), torch.enable_grad():
        on_both(lambda block, x: [block(x)])


def test_activation_checkpointing():
    on_both(lambda block, x: torch.autograd.grad(checkpoint(block, x, use_reentrant=False).square().sum(), block.phi))


def test_a_checkpoint_is_recomputed_under_the_profiler():
    def outcome(block, x):
        loss = checkpoint(block, x, use_reentrant=False).square().sum()
        with torch.autograd.profiler.profile():
            return torch.autograd.grad(loss, block.phi)

    on_both(outcome)


def test_an_attribute_that_is_a_tensor_is_read_on_each_call():
    tensors = random_tensors(schema.PRE_SINKHORN)
    hc_eps = torch.tensor(0.5)
    mhc_pre_sinkhorn(*tensors, hc_eps=hc_eps)
    changed = mhc_pre_sinkhorn(*tensors, hc_eps=hc_eps.fill_(0.25))
    assert all(map(torch.equal, changed, mhc_pre_sinkhorn(*tensors, hc_eps=0.25)))


def test_a_count_that_is_a_float_is_named():
    tensors = random_tensors(schema.PRE_SINKHORN)
    mhc_pre_sinkhorn(*tensors, num_iters=3)
    with pytest.raises(RuntimeError, match="num_iters"):
        mhc_pre_sinkhorn(*tensors, num_iters=3.0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_profiler_sees_the_operators(mode, kernel_calls):
    block = random_block()
    with mode(), torch.autograd.profiler.profile() as profile:
        block(torch.randn(2, 4, 8))
    assert {"mhc::pre_sinkhorn", "mhc::post"} <= {event.name for event in profile.function_events}
    assert kernel_calls == {"forward": 2}


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_kernels_stay_whole_under_torch_compile(dynamic, kernel_calls):
    torch.compiler.reset()
    block = random_block()
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic)
    for tokens in (3, 5) if dynamic else (3,):
        x = torch.randn(tokens, 2, 4, 8).transpose(0, 1)
        expected = [block(x), *gradients(block, [x])]
        kernel_calls.clear()
        assert_close([compiled(x), *gradients(compiled, [x])], expected, 1e-6)
        assert kernel_calls == {"forward": 4, "backward": 2}


@pytest.mark.slow
def test_an_eager_graph_is_differentiated_from_within_a_compiled_function():
    def outcome(block, x):
        loss = block(x.transpose(0, 1)).square().sum()
        torch.compile(lambda: (2 * loss).backward(), backend="eager")()
        gradient = block.phi.grad
        block.zero_grad()
        return [gradient]

    on_both(outcome)


@pytest.mark.slow
def test_compiled_autograd():
    block = random_block(num_iters=2)
    x = torch.randn(3, 4, 8, requires_grad=True)
    expected = torch.autograd.grad(block(x).square().sum(), [x, block.phi])
    loss = block(x).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        loss.backward()
    assert_close([x.grad, block.phi.grad], expected, 1e-6)


@pytest.mark.slow
def test_a_decomposed_exported_program_does_not_need_us():
    block = random_block(num_iters=1)
    x = torch.randn(2, 4, 8)
    program = torch.export.export(block, (x,)).run_decompositions()
    assert not [node for node in program.graph.nodes if str(node.target).startswith("mhc")]
    assert_close([program.module()(x)], [block(x)])
