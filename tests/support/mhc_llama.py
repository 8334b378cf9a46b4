"""A Llama with mHC around its sublayers. Tests copy this file into a checkpoint, as the code that comes with it.

With `plain_mhc` in the config, the mHC is plain PyTorch. With `experts`, each MLP is a small mixture of experts.
"""

import torch
from torch import nn
from transformers.models.llama import modeling_llama

from mhc_onnx.torch import mhc_post, mhc_pre_sinkhorn

STREAMS = 4


class Site(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.is_plain = getattr(config, "plain_mhc", False)
        self.phi = nn.Parameter(torch.randn(24, STREAMS * config.hidden_size) / (2 * config.hidden_size**0.5))
        self.alpha = nn.Parameter(torch.ones(3))
        self.base = nn.Parameter(torch.randn(24))

    def forward(self, x, sublayer):
        if self.is_plain:
            return self.in_plain_pytorch(x, sublayer)
        h_in, h_post, h_res = mhc_pre_sinkhorn(x, self.phi, self.alpha, self.base)
        return mhc_post(x, h_res, sublayer(h_in), h_post)

    def in_plain_pytorch(self, x, sublayer):
        wide = x.float()
        flat = wide.flatten(2)
        mixes = flat @ self.phi.float().T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + 1e-6)
        alpha = self.alpha.float()
        base = self.base.float()
        h_pre = torch.sigmoid(mixes[..., :4] * alpha[0] + base[:4]) + 1e-6
        h_post = 2 * torch.sigmoid(mixes[..., 4:8] * alpha[1] + base[4:8])
        h_res = (mixes[..., 8:] * alpha[2] + base[8:]).unflatten(-1, (4, 4)).softmax(-1) + 1e-6
        for axis in [-2] + [-1, -2] * 19:
            h_res = h_res / (h_res.sum(axis, keepdim=True) + 1e-6)
        h_out = sublayer((h_pre[..., None] * wide).sum(2).to(x.dtype))
        return (h_post[..., None] * h_out.float()[:, :, None] + h_res.mT @ wide).to(x.dtype)


class Experts(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.router = nn.Linear(config.hidden_size, config.experts, bias=False)
        self.experts = nn.Linear(config.hidden_size, config.experts * config.hidden_size, bias=False)

    def forward(self, hidden):
        scores = self.router(hidden).softmax(-1)
        weights, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(-1, chosen, weights)
        return (gates[..., None] * self.experts(hidden).unflatten(-1, (scores.shape[-1], -1))).sum(-2)


class Layer(modeling_llama.LlamaDecoderLayer):
    def __init__(self, config, index):
        super().__init__(config, index)
        self.attn_site = Site(config)
        self.mlp_site = Site(config)
        if getattr(config, "experts", 0):
            self.mlp = Experts(config)

    def forward(self, x, **options):
        if x.dim() == 3:
            x = x[:, :, None].repeat(1, 1, STREAMS, 1)
        x = self.attn_site(x, lambda hidden: self.self_attn(self.input_layernorm(hidden), **options)[0])
        return self.mlp_site(x, lambda hidden: self.mlp(self.post_attention_layernorm(hidden)))


class MeanThenNorm(modeling_llama.LlamaRMSNorm):
    def forward(self, x):
        return super().forward(x.mean(2))


class MhcLlama(modeling_llama.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers = nn.ModuleList(Layer(config, index) for index in range(config.num_hidden_layers))
        self.model.norm = MeanThenNorm(config.hidden_size, config.rms_norm_eps)
        self.post_init()
