"""Small language models, written from each framework's own conventions, and transformers' view of a folder."""

import math

import torch
import torch.nn.functional as F

TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6, 5, 3], [2, 7, 18, 2, 8, 1, 8, 20, 8, 4]])


def random_tensors(shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return {name: (0.4 * torch.randn(shape, generator=generator)).to(dtype) for name, shape in shapes.items()}


def pretrained(folder):
    """The model in a folder, which must have every key and no other."""
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info
    return model.eval()


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens).logits


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


def _norm(x, weight, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotated(x, theta, *, pairs, scaling=None):
    """Rotary embedding of (batch, position, head, size), on neighbouring elements or on the two halves."""
    size = x.shape[-1]
    speeds = theta ** -(torch.arange(0, size, 2) / size)
    if scaling:  # Llama 3.1 slows down what turns less than 4 times in 8192 positions
        kept = ((8192 * speeds / (2 * math.pi) - 1) / 3).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / scaling)
    angles = torch.outer(torch.arange(x.shape[1]).float(), speeds)[:, None]
    z = torch.complex(*((x[..., 0::2], x[..., 1::2]) if pairs else x.chunk(2, -1))) * torch.exp(1j * angles)
    return torch.cat([z.real, z.imag], -1)  # queries and keys get the same order, so it does not matter which


def _attend(q, k, v, back=None):
    distance = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    mask = (distance >= 0) & (distance <= (back or q.shape[1]))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2).flatten(2)


def meta_weights(params, ffn=24, vocab=23):
    dim, size = params["dim"], params["dim"] // params["n_heads"]
    kv = params.get("n_kv_heads", params["n_heads"]) * size
    layer = {"attention.wq": (dim, dim), "attention.wk": (kv, dim), "attention.wv": (kv, dim)}
    layer |= {"attention.wo": (dim, dim), "attention_norm": (dim,), "ffn_norm": (dim,)}
    layer |= {"feed_forward.w1": (ffn, dim), "feed_forward.w2": (dim, ffn), "feed_forward.w3": (ffn, dim)}
    shapes = {f"layers.{i}.{name}.weight": shape for i in range(params["n_layers"]) for name, shape in layer.items()}
    return random_tensors(
        {"tok_embeddings.weight": (vocab, dim), **shapes, "norm.weight": (dim,), "output.weight": (vocab, dim)}
    )


def meta_logits(weights, params, tokens=TOKENS):
    size, eps = params["dim"] // params["n_heads"], params["norm_eps"]
    rope = {"theta": params.get("rope_theta", 1e4), "pairs": True, "scaling": 8 * params.get("use_scaled_rope", 0)}
    x = weights["tok_embeddings.weight"][tokens]
    for i in range(params["n_layers"]):
        w = {name.split(".")[-2]: tensor for name, tensor in weights.items() if name.startswith(f"layers.{i}.")}
        h = _norm(x, w["attention_norm"], eps)
        q, k, v = (F.linear(h, w[name]).unflatten(-1, (-1, size)) for name in ("wq", "wk", "wv"))
        x = x + F.linear(_attend(_rotated(q, **rope), _rotated(k, **rope), v), w["wo"])
        h = _norm(x, w["ffn_norm"], eps)
        x = x + F.linear(F.silu(F.linear(h, w["w1"])) * F.linear(h, w["w3"]), w["w2"])
    return F.linear(_norm(x, weights["norm.weight"], eps), weights["output.weight"])


def megatron_weights(args):
    """Under the keys of a distributed checkpoint, with layers and experts stacked."""
    hidden, size, ffn = args["hidden_size"], args["kv_channels"], args["ffn_hidden_size"]
    qkv = (args["num_attention_heads"] + 2 * args["num_query_groups"]) * size
    layer = {
        "self_attention.linear_qkv.layer_norm_weight": (hidden,),
        "self_attention.linear_qkv.weight": (qkv, hidden),
        "self_attention.linear_proj.weight": (hidden, args["num_attention_heads"] * size),
        "mlp.linear_fc1.layer_norm_weight": (hidden,),
    }
    if experts := args.get("num_experts"):
        inner = args.get("moe_ffn_hidden_size", ffn)
        layer["mlp.router.weight"] = (experts, hidden)
        layer["mlp.experts.experts.linear_fc1.weight"] = (experts, 2 * inner, hidden)
        layer["mlp.experts.experts.linear_fc2.weight"] = (experts, hidden, inner)
    else:
        layer |= {"mlp.linear_fc1.weight": (2 * ffn, hidden), "mlp.linear_fc2.weight": (hidden, ffn)}
    if inner := args.get("moe_shared_expert_intermediate_size"):
        layer["mlp.shared_experts.linear_fc1.weight"] = (2 * inner, hidden)
        layer["mlp.shared_experts.linear_fc2.weight"] = (hidden, inner)
        layer["mlp.shared_experts.gate_weight"] = (1, hidden)
    if args.get("add_qkv_bias") or args.get("add_bias_linear"):
        layer["self_attention.linear_qkv.bias"] = (qkv,)
    if args.get("add_bias_linear"):
        layer["self_attention.linear_proj.bias"] = layer["mlp.linear_fc2.bias"] = (hidden,)
        layer["mlp.linear_fc1.bias"] = (2 * ffn,)
    if args.get("qk_layernorm"):
        layer["self_attention.q_layernorm.weight"] = layer["self_attention.k_layernorm.weight"] = (size,)
    shapes = {f"decoder.layers.{name}": (args["num_layers"], *shape) for name, shape in layer.items()}
    shapes["embedding.word_embeddings.weight"] = (args["padded_vocab_size"], hidden)
    if args["untie_embeddings_and_output_weights"]:
        shapes["output_layer.weight"] = (args["padded_vocab_size"], hidden)
    return random_tensors(shapes | {"decoder.final_layernorm.weight": (hidden,)})


def _glu(h, w, prefix, index=...):
    gate, up = F.linear(h, w[f"{prefix}.linear_fc1.weight"][index], w.get(f"{prefix}.linear_fc1.bias")).chunk(2, -1)
    return F.linear(F.silu(gate) * up, w[f"{prefix}.linear_fc2.weight"][index], w.get(f"{prefix}.linear_fc2.bias"))


def _megatron_mlp(h, w, args):
    if "mlp.router.weight" not in w:
        return _glu(h, w, "mlp")
    scores, top_k = F.linear(h, w["mlp.router.weight"]), args.get("moe_router_topk", 2)
    chosen = scores >= scores.topk(top_k).values[..., -1:]
    before = args.get("moe_router_pre_softmax")
    shares = scores.softmax(-1) * chosen if before else scores.masked_fill(~chosen, -math.inf).softmax(-1)
    out = sum(shares[..., e, None] * _glu(h, w, "mlp.experts.experts", e) for e in range(scores.shape[-1]))
    if "mlp.shared_experts.gate_weight" in w:
        out = out + F.linear(h, w["mlp.shared_experts.gate_weight"]).sigmoid() * _glu(h, w, "mlp.shared_experts")
    return out


def megatron_logits(weights, args, tokens=TOKENS):
    weights = {name: tensor.float() for name, tensor in weights.items()}
    groups, size, eps = args["num_query_groups"], args["kv_channels"], args.get("norm_epsilon", 1e-5)
    rope = {"theta": args.get("rotary_base", 1e4), "pairs": args.get("rotary_interleaved")}
    rope["scaling"] = args.get("use_rope_scaling") and args["rope_scaling_factor"]
    embedding = weights["embedding.word_embeddings.weight"]
    x = embedding[tokens]
    for i in range(args["num_layers"]):
        w = {n.removeprefix("decoder.layers."): t[i] for n, t in weights.items() if n.startswith("decoder.layers.")}
        a = {name.removeprefix("self_attention."): tensor for name, tensor in w.items()}
        h = _norm(x, a["linear_qkv.layer_norm_weight"], eps)
        qkv = F.linear(h, a["linear_qkv.weight"], a.get("linear_qkv.bias")).unflatten(-1, (groups, -1, size))
        q, k, v = qkv[..., :-2, :].flatten(2, 3), qkv[..., -2, :], qkv[..., -1, :]
        if "q_layernorm.weight" in a:
            q, k = _norm(q, a["q_layernorm.weight"], eps), _norm(k, a["k_layernorm.weight"], eps)
        attended = _attend(_rotated(q, **rope), _rotated(k, **rope), v, args.get("window_size", [None])[0])
        x = x + F.linear(attended, a["linear_proj.weight"], a.get("linear_proj.bias"))
        x = x + _megatron_mlp(_norm(x, w["mlp.linear_fc1.layer_norm_weight"], eps), w, args)
    x = _norm(x, weights["decoder.final_layernorm.weight"], eps)
    return F.linear(x, weights.get("output_layer.weight", embedding))[..., : args["vocab_size"]]
