"""Sites that are nearly ours, most of them too nearly for ordinary inputs to tell."""

import numpy as np
import pytest
import torch

from mhc_onnx import Session
from support import spellings
from support.fusing import (
    assert_same_function,
    export_legacy,
    fused,
    normal,
    operator_counts,
    reasons,
    run_plain,
    site_counts,
)
from support.spellings import EPS, Block, balance

X = normal(2, 3, spellings.N, spellings.D)


def exported(base=Block, **methods):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return export_legacy(type("Variant", (base,), methods)().eval(), torch.from_numpy(X))


def balance_with(step_at_ten):
    def mixing(self, logits):
        m = logits.softmax(-1) + EPS
        for step in range(39):
            axis = -1 if step % 2 else -2
            m = step_at_ten(m, axis) if step == 10 else m / (m.sum(axis, keepdim=True) + EPS)
        return m

    return mixing


def logits_with(change):
    return lambda self, z: change(*Block.logits(self, z))


def eps_outside_the_root(self, flat):
    return flat @ self.phi.T / (flat.square().mean(-1, keepdim=True).sqrt() + EPS)


def per_stream_norm(self, flat):
    streams = flat.reshape(*flat.shape[:2], self.n, self.d)
    return (streams * spellings.inv_rms(streams, EPS)).flatten(2) @ self.phi.T


def norm_over_tokens(self, flat):
    return flat @ self.phi.T * (flat.square().mean((1, 2), keepdim=True) + EPS).rsqrt()


LOOK_ALIKES = {
    "clamped mixing logits": ({"logits": logits_with(lambda a, b, c: (a, b, c.clamp(-30, 30)))}, "Clip", "clamp"),
    "clamped read logits": ({"logits": logits_with(lambda a, b, c: (a.clamp(-30, 30), b, c))}, "Clip", "clamp"),
    "clamped write logits": ({"logits": logits_with(lambda a, b, c: (a, b.clamp(-30, 30), c))}, "Clip", "clamp"),
    "clamped result": ({"mixing": lambda self, z: balance(z).clamp(min=1e-9)}, "Clip", "clamp"),
    "one clamped sum": (
        {"mixing": balance_with(lambda m, axis: m / m.sum(axis, keepdim=True).clamp(min=EPS))},
        "Clip",
        "clamp",
    ),
    "one epsilon missing": (
        {"mixing": balance_with(lambda m, axis: m / m.sum(axis, keepdim=True))},
        "Div_11",
        "after 11 passes",
    ),
    "one sum over the other axis": (
        {"mixing": balance_with(lambda m, axis: m / (m.sum(-3 - axis, keepdim=True) + EPS))},
        "Div_11",
        "after 11 passes",
    ),
    "an extra 1e-20": ({"mixing": lambda self, z: balance(z, eps=0) + 1e-20}, "", "departs from Sinkhorn"),
    "one extra pass": ({"mixing": spellings.NearWrongAxes.mixing}, "", "41 passes"),
    "rounded midway": ({"mixing": lambda self, z: balance(z.half().float())}, "Cast", "rounds to float16"),
    "a norm per stream": ({"project": per_stream_norm}, "", "more than one norm"),
    "a norm over tokens": ({"project": norm_over_tokens}, "ReduceMean", "across tokens"),
    "no norm": ({"project": lambda self, flat: flat @ self.phi.T}, "", "divided by their RMS"),
    "epsilon outside the root": ({"project": eps_outside_the_root}, "", "`approximate=True`"),
    "two epsilons": ({"read": spellings.LigerDefaults.read}, "", "`approximate=True`"),
}


HEAVY_PART_DIFFERS = {"clamped read logits", "clamped write logits", "epsilon outside the root", "no norm"}
HEAVY_PART_DIFFERS |= {"a norm per stream", "a norm over tokens"}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_pre_sinkhorn_is_left_with_its_reason_and_the_rest_still_fuses(name):
    methods, node, reason = LOOK_ALIKES[name]
    model = exported(**methods)
    result, findings = fused(model)
    assert site_counts(result) == (0, 1)
    assert operator_counts(result)["MhcPre"] == (name not in HEAVY_PART_DIFFERS)
    (left,) = (finding for finding in findings if finding.verdict == "left")
    assert node in left.node
    assert reason in left.reason
    for scale in (1, 1e-5, 1e4):
        assert_same_function(model, result, {"x": X * np.float32(scale)})


@pytest.mark.parametrize(
    ("name", "least", "most"), [("two epsilons", 1e-7, 1e-2), ("epsilon outside the root", 1e-2, 9)]
)
def test_approximate_fuses_near_misses_and_reports_the_worst_error(name, least, most):
    model = exported(**LOOK_ALIKES[name][0])
    result, findings = fused(model, approximate=True)
    assert site_counts(result) == (1, 1)
    (finding,) = (finding for finding in findings if finding.verdict == "approximated")
    assert least < finding.worst_error < most
    assert_same_function(model, result, {"x": X})


@pytest.mark.parametrize("name", ["one extra pass", "a norm per stream", "clamped result"])
def test_approximate_does_not_fuse_a_different_function(name):
    assert site_counts(fused(exported(**LOOK_ALIKES[name][0]), approximate=True)[0]) == (0, 1)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (spellings.NearWrongAxes.write, "axis of its sum"),
        (
            lambda self, x, h, post, res: (res.transpose(2, 3) @ x).clamp(-99, 99) + post[..., None] * h[:, :, None],
            "write gate",
        ),
        (
            lambda self, x, h, post, res: res.transpose(2, 3) @ x + post.mean(0)[..., None] * h[:, :, None],
            "between tokens",
        ),
    ],
)
def test_post_is_left_with_its_reason_and_pre_still_fuses(write, reason):
    model = exported(write=write)
    result, findings = fused(model)
    assert site_counts(result) == (1, 0)
    assert reason in reasons(findings)
    assert_same_function(model, result, {"x": X})


def test_a_norm_epsilon_of_1e_20_arrives_intact():
    class Flat(Block):
        def project(self, flat):
            return flat @ self.phi.T * spellings.inv_rms(flat, 1e-20)

        def forward(self, x):
            return self.read(x)

    block = Flat().eval()
    for parameter, value in ((block.phi, 1 / block.phi.shape[1]), (block.alpha, 1), (block.bias, 0)):
        parameter.data.fill_(value)
    result, _ = fused(export_legacy(block, torch.from_numpy(X)))
    (node,) = (node for node in result.graph.node if node.op_type == "MhcPreSinkhorn")
    assert {attribute.name: attribute.f for attribute in node.attribute}["norm_eps"] == np.float32(1e-20)
    for level, h_post in ((1e-11, 1.04971), (0, 1)):
        np.testing.assert_allclose(run_plain(result, {"x": np.full_like(X, level)})[1], h_post, atol=1e-5)


def test_sharp_log_space_sinkhorn_stays_finite():
    def mixing(self, z):
        z = z / 0.01
        for axis in (-1, -2) * 5:
            z = z - z.logsumexp(axis, keepdim=True)
        return z.exp()

    def read(self, x):
        pre, post, res = self.logits(self.project(x.flatten(2)))
        return (pre.sigmoid()[..., None] * x).sum(2), 2 * post.sigmoid(), self.mixing(res)

    model, x = exported(mixing=mixing, read=read), normal(8, 16, spellings.N, spellings.D)
    result, _ = fused(model)
    assert site_counts(result) == (1, 1)
    for y in (run_plain(result, {"x": x})[0], Session(result).run(None, {"x": x})[0]):
        np.testing.assert_allclose(y, run_plain(model, {"x": x})[0], atol=2e-3)


@pytest.mark.parametrize(("dtype", "name"), [(torch.float16, "float16"), (torch.bfloat16, "bfloat16")])
def test_a_sixteen_bit_site_with_clamped_logits_gives_mhc_pre_its_streams_as_they_are(dtype, name):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        block = type("Clamped", (spellings.Transformers,), {"mixing": lambda self, z: balance(z.clamp(-1, 1), 3)})()
    block.eval().layer.to(dtype)
    x = torch.from_numpy(X).to(dtype)
    result, _ = fused(export_legacy(block, x))
    assert [node.input[0] for node in result.graph.node if node.domain] == ["x", "x"]
    assert operator_counts(result)["MhcPre"] == 1
    (y,) = Session(result).run(None, {"x": x.float().numpy().astype(name)})
    expected = block.float()(x.float()).detach().numpy()
    np.testing.assert_allclose(y.astype(np.float32), expected, atol=2 * torch.finfo(dtype).eps * np.abs(expected).max())
