"""The vision block, which is the only way to linear_input and rotate, and the patch embedding."""

import torch
from torch.nn import functional

from checks import GPU_BACKENDS, assert_accurate
from hopkern.blocks import vision
from hopkern.nn._fp8_weight import dequantize
from hopkern.ops.linear.reference import quantize_weight
from ops.layer_oracle import turned
from stress.problem import HALVES, Operator, Problem, length, maybe

STATIC_SCALE = 0.05
ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": functional.silu,
    "swiglu": functional.silu,
}


class Tensors(dict):
    """A block's tensors by name. Its methods give the records, for this call's copies too."""

    def add_layer(self, name, rows, columns, dtype, scheme, is_static, has_bias=True):
        weight = torch.randn(rows, columns) * columns**-0.5
        self[f"{name}.bias"] = torch.randn(rows).to(dtype) if has_bias else None
        if scheme is None:
            self[f"{name}.weight"] = weight.to(dtype)
            return
        self[f"{name}.weight"], self[f"{name}.scale"] = quantize_weight(weight, scheme)
        self[f"{name}.input_scale"] = torch.tensor(STATIC_SCALE) if is_static else None

    def add_norm(self, name, kind, size, dtype):
        if kind is None or kind == "bare":
            return
        self[f"{name}.weight"] = (1 + torch.randn(size) / 4).to(dtype)
        self[f"{name}.bias"] = None if kind == "rms" else (torch.randn(size) / 4).to(dtype)
        self[f"{name}.alpha"] = torch.tensor([0.7], dtype=dtype) if kind[0] == "d" else None
        self[f"{name}.shift"] = torch.tensor([0.2], dtype=dtype) if kind == "derf" else None

    def layer(self, name):
        if self.get(f"{name}.weight") is not None:
            return vision.Layer(*(self.get(f"{name}.{field}") for field in vision.Layer._fields))

    def norm(self, name, kind):
        parameters = (self.get(f"{name}.{field}") for field in vision.Norm._fields[2:])
        kind = {"bare": "layer", "derf": "dyt"}.get(kind, kind)
        return kind and vision.Norm(kind, 1e-3, *parameters)


def formula(args, dtype):
    """In float64, or as PyTorch would run it, with every step rounded to `dtype`."""
    x, attention, mlp, tokens, *_ = args
    is_exact = dtype == torch.float64

    def rounded(y, dtype=dtype):
        return y.double() if is_exact else y.to(dtype).double()

    def normed(y, norm):
        if norm is None:
            return y
        if norm.kind == "dyt":
            y = y * norm.alpha.item()
            y = y.tanh() if norm.shift is None else (y + norm.shift.item()).erf()
        else:
            y = y - y.mean(-1, keepdim=True) * (norm.kind == "layer")
            y = y / (y.square().mean(-1, keepdim=True) + norm.eps).sqrt()
        y = y if norm.weight is None else y * norm.weight
        return rounded(y if norm.bias is None else y + norm.bias)

    def project(y, layer):
        if layer.scale is None:
            y = y @ rounded(layer.weight).T
        else:
            scale = layer.input_scale or y.abs().amax(-1, keepdim=True) / 448
            y = rounded(y / scale, torch.float8_e4m3fn) * scale
            y = y @ dequantize(layer.weight, layer.scale, torch.float64).T
        return rounded(y if layer.bias is None else y + layer.bias)

    def rotated(y):
        if tokens.grid:
            y = turned(y, *tokens.grid)
        y = y.transpose(1, 2).clone()
        if tokens.tables:
            cos, sin, skipped, interleaved = tokens.tables
            half = y.shape[-1] // 2
            low = torch.arange(half) * (1 + interleaved)
            high, part = low + (1 if interleaved else half), y[:, :, skipped:]
            partner = torch.empty_like(part)
            partner[..., low], partner[..., high] = -part[..., high], part[..., low]
            y[:, :, skipped:] = part * cos + partner * sin
        return rounded(y)

    def added(y, inner, branch):
        update = project(normed(inner, branch.inner_norm), branch.out)
        update = update if branch.layer_scale is None else update * branch.layer_scale
        return rounded(y + update, x.dtype)

    y = x.double() if x.ndim == 3 else x.double()[None]
    h, count = normed(y, attention.norm), y.shape[1]
    qkv = torch.cat([project(h, layer) for layer in attention[1:4] if layer], -1)
    q, k, v = qkv.unflatten(-1, (3, attention.heads, -1)).unbind(2)
    q, k = rotated(normed(q, attention.q_norm)), rotated(normed(k, attention.k_norm))
    visible = torch.ones(count, count, dtype=torch.bool).tril(0 if tokens.causal else count)
    if tokens.starts is not None:
        sequence = torch.bucketize(torch.arange(count), tokens.starts, right=True)
        visible = visible & (sequence == sequence[:, None])
    visible = visible if tokens.mask is None else visible & tokens.mask
    scores = (q @ k.mT * attention.scale).masked_fill(~visible, -torch.inf)
    mixed = rounded(rounded(scores.softmax(-1)) @ v.transpose(1, 2))
    y = added(y, mixed.transpose(1, 2).flatten(2), attention)

    h = normed(y, mlp.norm)
    inner, value = torch.cat([project(h, layer) for layer in mlp[1:3] if layer], -1), 1
    if mlp.activation == "swiglu":
        inner, value = inner.chunk(2, -1)
    return added(y, rounded(ACTIVATIONS[mlp.activation](inner) * value), mlp).view(x.shape)


def block(
    shape=(2, 9, 64),
    heads=2,
    size=32,
    hidden=48,
    dtype=torch.bfloat16,
    autocast=False,
    scheme=None,
    is_static=False,
    is_apart=True,
    norm="layer",
    head_norm=None,
    inner_norm=None,
    activation="gelu",
    rope=None,
    sight=None,
    repeats=1,
):
    """`is_apart`: q, k and v are three layers, and SwiGLU's gate and value two."""
    (*rows, width), kept, inputs = shape, torch.float32 if autocast else dtype, Tensors()
    count, inner = rows[-1], heads * size
    inputs["x"] = (torch.randn(shape) + 0.5).to(kept)
    layers = dict.fromkeys("qkv", (inner, width)) if is_apart else {"q": (3 * inner, width)}
    ups = ["up", "value"][: 1 + (activation == "swiglu")]
    layers |= (
        dict.fromkeys(ups, (hidden, width)) if is_apart else {"up": (len(ups) * hidden, width)}
    )
    for name, sizes in (layers | {"out": (width, inner), "down": (width, hidden)}).items():
        inputs.add_layer(name, *sizes, kept, scheme, is_static, has_bias=name != "k")
    norms = {"norm1": (norm, width), "norm2": (norm, width), "q_norm": (head_norm, size)}
    norms |= {"k_norm": (head_norm, size), "inner1": (inner_norm, inner)}
    norms |= {"inner2": (inner_norm, hidden)}
    for name, (kind, channels) in norms.items():
        inputs.add_norm(name, kind, channels, kept)
    inputs["scale1"], inputs["scale2"] = torch.randn(2, width).to(kept)
    skipped = min(count, 2)
    if rope == "grid":
        inputs["pos"] = torch.randint(40, (rows[0] if rows[1:] else 1, count, 2))
    elif rope:
        angles = 6 * torch.rand(*[heads] * (rope == "interleaved"), count - skipped, size)
        inputs["cos"], inputs["sin"] = angles.cos().to(kept), angles.sin().to(kept)
    if len(rows) == 1:
        inputs["starts"] = torch.tensor([0, count // 3, count // 3, count], dtype=torch.int32)
    elif sight == "mask":
        inputs["mask"] = (torch.rand(rows[0], 1, count, count) < 0.6) | torch.eye(count).bool()

    def arguments(tensors):
        t = Tensors(tensors)
        n = {name: t.norm(name, kind) for name, (kind, _) in norms.items()}
        attention = vision.Attention(
            *(n["norm1"], *map(t.layer, ("q", "k", "v", "out")), t["scale1"], n["inner1"], heads),
            scale=0.8 * size**-0.5,
            q_norm=n["q_norm"],
            k_norm=n["k_norm"],
        )
        layers = map(t.layer, ("up", "value", "down"))
        mlp = vision.Mlp(n["norm2"], *layers, t["scale2"], n["inner2"], activation)
        tokens = vision.Tokens(t.get("mask"), sight == "causal", t.get("starts"))
        if rope == "grid":
            tokens = tokens._replace(grid=vision.Grid(t["pos"], 100.0))
        elif rope:
            tables = vision.Tables(t["cos"], t["sin"], skipped, rope == "interleaved")
            tokens = tokens._replace(tables=tables)
        following = (repeats - 1) * (vision.Parts(attention, mlp, tokens),)
        args = vision.BlockArgs(t["x"], attention, mlp, tokens, following=following)
        return vision.under_autocast(args, dtype) if autocast else args

    def forward(**tensors):
        out = vision.vision_block(arguments(tensors))
        if isinstance(out, str):  # A model would now run its stock code.
            raise ValueError(out)
        return {"out": out}

    def check(results):
        args = arguments(inputs)
        exact = plain = args.x
        for _ in range(repeats):
            exact = formula(args._replace(x=exact), torch.float64)
            plain = formula(args._replace(x=plain.to(kept)), dtype)
        assert results["out"].dtype == kept
        assert_accurate(results["out"], exact, plain)

    return Problem(inputs, forward, check)


def draw(rng, on_cpu):
    scheme = maybe(rng, 0.4, rng.choice(["tensor", "channel", "block"]))
    head_norm = maybe(rng, 0.3, rng.choice(["layer", "rms", "dyt", "derf"]))
    rope = rng.choice([None, "grid", "half", "interleaved"])
    is_whole = scheme == "block" or rope == "grid" or head_norm in ("layer", "rms")
    tokens = length(rng, 70, 4) if rng.random() < 0.95 else 0
    return {
        "shape": [*[rng.randint(1, 2)] * (rng.random() < 0.8), tokens, 8 * rng.randint(4, 40)],
        "heads": 2 if scheme == "block" else rng.randint(1, 3),
        "size": 64 if is_whole else 8 * rng.randint(2, 10),
        "hidden": 8 * rng.randint(4, 20) if scheme == "block" else rng.randint(32, 160),
        "dtype": rng.choice(HALVES),
        **{name: rng.random() < 0.4 for name in ("autocast", "is_static", "is_apart")},
        "scheme": scheme,
        "norm": rng.choice(["layer", "layer", "bare", "rms", "dyt", "derf"]),
        "head_norm": head_norm,
        "inner_norm": maybe(rng, 0.3, rng.choice(["layer", "rms", "dyt"])),
        "activation": rng.choice(list(ACTIVATIONS)),
        "rope": rope,
        "sight": rng.choice([None, None, "mask", "causal"]),
        "repeats": 2 if scheme is None and rng.random() < 0.2 else 1,
    }


def embedding(
    shape=(2, 3, 30, 45),
    patch=(14, 14),
    width=40,
    dtype=torch.float16,
    autocast=False,
    has_bias=True,
):
    kept = torch.float32 if autocast else dtype
    inputs = {"images": torch.randn(shape), "weight": torch.randn(width, shape[1], *patch) / 16}
    inputs = {name: x.to(kept) for name, x in inputs.items()}
    inputs["bias"] = torch.randn(width).to(kept) if has_bias else None

    def forward(**tensors):
        out = vision.embed_patches(
            vision.EmbeddingArgs(**tensors, autocast=dtype if autocast else None)
        )
        if out is None:  # A model would now run its stock code.
            raise ValueError("the kernels do not take the call")
        return {"out": out}

    def check(results):
        images, weight = (inputs[name].to(dtype).double() for name in ("images", "weight"))
        bias = inputs["bias"].double() if has_bias else None
        exact = functional.conv2d(images, weight, bias, patch)
        assert results["out"].dtype == dtype
        assert_accurate(results["out"], exact, exact.to(dtype))

    return Problem(inputs, forward, check)


def draw_embedding(rng, on_cpu):
    patch = [rng.randint(1, 16) for _ in range(2)]
    return {
        "shape": [rng.randint(0, 3), rng.randint(1, 4), *(x + length(rng, 40) for x in patch)],
        "patch": patch,
        "width": length(rng, 100, 1),
        "dtype": rng.choice(HALVES),
        **{name: rng.random() < 0.5 for name in ("autocast", "has_bias")},
    }


def tokens(registers=None, shape=(2, 3, 30, 45), patch=(14, 14), width=40, **options):
    """The same convolution, among a model's tokens."""
    inputs = dict.fromkeys(["bias"]) | embedding(shape, patch, width, **options).inputs
    dtype, kept = options.get("dtype", torch.float16), inputs["weight"].dtype
    count = shape[2] // patch[0] * (shape[3] // patch[1])
    for name, rows in {"first": 1, "registers": registers, "positions": 1 + count}.items():
        inputs[name] = None if rows is None else torch.randn(1, rows, width).to(kept)

    def forward(registers=None, bias=None, **tensors):
        more = 0 if registers is None else registers.shape[1]
        out = tensors["first"].new_empty(shape[0], 1 + more + count, width)
        autocast = vision.name_of(dtype) if options.get("autocast") else None
        args = vision.TokensArgs(
            **tensors, registers=registers, bias=bias, autocast=autocast, out=out
        )
        if vision.embed_tokens(args) is None:  # A model would now run its stock code.
            raise ValueError("the kernels do not take the call")
        return {"out": out}

    def expected(rounded):
        images, weight = (inputs[name].to(dtype).double() for name in ("images", "weight"))
        bias = None if inputs["bias"] is None else inputs["bias"].double()
        rows = rounded(functional.conv2d(images, weight, bias, patch)).flatten(2).mT
        rows = torch.cat([inputs["first"].expand(shape[0], -1, -1), rows], 1) + inputs["positions"]
        more = [] if registers is None else [inputs["registers"].expand(shape[0], -1, -1)]
        return torch.cat([rows[:, :1], *more, rows[:, 1:]], 1)

    def check(results):
        plain = expected(lambda x: x.to(dtype).double()).to(kept)
        assert_accurate(results["out"], expected(torch.clone), plain)

    return Problem(inputs, forward, check)


def draw_tokens(rng, on_cpu):
    more = {"width": 8 * rng.randint(1, 12), "registers": maybe(rng, 0.5, rng.randint(0, 4))}
    return draw_embedding(rng, on_cpu) | more


FP8 = {"scheme": "channel", "dtype": torch.float16}
OPERATORS = {
    "vision_block": Operator(
        block,
        draw,
        edges=[
            {"rope": "half", "size": 72, "activation": "quick_gelu", "shape": (9, 64)},
            {"rope": "interleaved", "dtype": torch.float16, "autocast": True, "hidden": 37},
            {"repeats": 3},
            # Rows of two and of four warps.
            {"shape": (1, 5, 1032), "heads": 1, "rope": "grid", "head_norm": "rms", **FP8},
            {"shape": (1, 3, 2056), "heads": 1, "norm": "rms", "activation": "swiglu"},
            {"norm": "derf", "head_norm": "dyt", "is_static": True, **FP8},
            # Attention writes FP8: heads of 9 blocks of 8, packed, and from splits of its keys.
            {"shape": (9, 64), "size": 72, "activation": "swiglu", **FP8},
            {"shape": (1, 1400, 32), "heads": 1, "autocast": True, **FP8},
            # The bounds follow DyT's rows, and SwiGLU finds its own scales.
            {"norm": "dyt", "activation": "quick_gelu", **FP8},
            # initcheck cannot see a 16-bit stream that TMA stores, so many rows get an fp32 one.
            {
                "shape": (1, 130, 64),
                "norm": "derf",
                "hidden": 300,
                "activation": "swiglu",
                "autocast": True,
                **FP8,
            },
            {
                "size": 64,
                "activation": "swiglu",
                "hidden": 200,
                "scheme": "block",
                "shape": (1, 9, 264),
            },
            {
                "size": 64,
                "activation": "swiglu",
                "is_apart": False,
                "hidden": 136,
                "scheme": "block",
            },
        ],
        full=[
            {"shape": (2, 1370, 768), "heads": 12, "size": 64, "hidden": 3072, **options}
            for options in ({}, FP8)
        ],
    ),
    "embed_patches": Operator(
        embedding,
        draw_embedding,
        edges=[{}, {"patch": (4, 6), "dtype": torch.bfloat16, "autocast": True, "width": 13}],
        full=[{"shape": (2, 3, 518, 518), "width": 768}],
        backends=GPU_BACKENDS,
    ),
    "embed_tokens": Operator(
        tokens,
        draw_tokens,
        edges=[{}, {"registers": 3, "dtype": torch.bfloat16, "autocast": True, "has_bias": False}],
        full=[{"shape": (2, 3, 518, 518), "width": 768}],
        backends=GPU_BACKENDS,
    ),
}
