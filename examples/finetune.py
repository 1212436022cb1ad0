"""Fine-tunes a small language model whose layers are kernels. No backward kernel is written.

    python examples/finetune.py                   a tiny model with random weights
    python examples/finetune.py --pretrained      SmolLM2-135M-Instruct, which is downloaded

The second needs `pip install huggingface_hub safetensors "tokenizers>=1"`.
At each step, every device gets one sequence.
"""

import argparse
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import layers
import numpy as np

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = layers.BLOCK
TEXT = (
    "A kernel computes one block of its result at each step of a grid. "
    "Its backward pass is made of kernels too, and nobody has to write them. "
)
# The names that Hugging Face gives to a layer's weights.
NAMES = {
    "attention_gain": "input_layernorm",
    "mlp_gain": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


def random_model():
    """Returns its configuration, its weights and its tokeniser, whose tokens are bytes."""
    config = dict(num_attention_heads=2, num_key_value_heads=1, rope_theta=1e4, rms_norm_eps=1e-5)
    shapes = dict(q=(128, 128), k=(64, 128), v=(64, 128), o=(128, 128))
    shapes |= dict(gate=(256, 128), up=(256, 128), down=(128, 256))
    rng = np.random.default_rng(0)
    stack = {name: rng.standard_normal((2, *x), np.float32) / 16 for name, x in shapes.items()}
    stack |= {name: np.ones((2, 128), np.float32) for name in ("attention_gain", "mlp_gain")}
    embeddings = rng.standard_normal((256, 128), np.float32) / 16
    weights = dict(embeddings=embeddings, gain=np.ones(128, np.float32), layers=stack)
    return config, weights, lambda text: list(text.encode())


def pretrained_model():
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    download = functools.partial(hf_hub_download, CHECKPOINT)
    config = json.loads(Path(download("config.json")).read_bytes())
    arrays = load_file(download("model.safetensors"))
    tokeniser = Tokenizer.from_file(download("tokenizer.json")).compile()

    def weight(name):
        return np.asarray(arrays[f"model.{name}.weight"], np.float32)

    depth = range(config["num_hidden_layers"])
    stack = {
        x: np.stack([weight(f"layers.{n}.{name}") for n in depth]) for x, name in NAMES.items()
    }
    weights = dict(embeddings=weight("embed_tokens"), gain=weight("norm"), layers=stack)
    return config, weights, lambda text: tokeniser.encode(text).ids


def rotated(x, theta):
    """Rotary position embeddings, for [..., length, width]."""
    length, width = x.shape[-2:]
    angles = jnp.arange(length)[:, None] / theta ** jnp.linspace(0, 1, width // 2, endpoint=False)
    turned = jax.lax.complex(*jnp.split(x, 2, -1)) * jnp.exp(1j * angles)
    return jnp.concatenate([turned.real, turned.imag], -1)


def loss(config, weights, tokens):
    """The mean cross-entropy of each next token, for tokens of [batch, length + 1]."""
    batch, groups = len(tokens), config["num_key_value_heads"]
    norm = functools.partial(layers.rms_norm, epsilon=config["rms_norm_eps"])
    width = weights["gain"].size // config["num_attention_heads"]
    # The heads of a group share their keys and values.
    attention = jax.vmap(jax.vmap(jax.vmap(layers.causal_attention, (0, None, None))))

    def heads(x):
        return x.reshape(batch, LENGTH, groups, -1, width).transpose(0, 2, 3, 1, 4)

    def layer(x, w):
        normed = norm(x, w["attention_gain"])
        q, k, v = (heads(layers.linear(normed, w[name])) for name in "qkv")
        q, k = (rotated(each, config["rope_theta"]) for each in (q, k))
        mixed = attention(q, k[:, :, 0], v[:, :, 0]).transpose(0, 3, 1, 2, 4)
        x += layers.linear(mixed.reshape(x.shape), w["o"])
        return x + layers.feed_forward(norm(x, w["mlp_gain"]), w["gate"], w["up"], w["down"]), None

    embeddings = weights["embeddings"]
    x, _ = jax.lax.scan(layer, embeddings[tokens[:, :-1].ravel()], weights["layers"])
    x = norm(x, weights["gain"])
    right_logits = (x * embeddings[tokens[:, 1:].ravel()]).sum(1)
    return (layers.log_partition(x, embeddings) - right_logits).mean()


def train_step(config, rate, weights, squares, tokens, step):
    """One step of RMSProp. `squares` are the running means of the squared gradients."""
    value, gradients = jax.value_and_grad(functools.partial(loss, config))(weights, tokens)
    squares = jax.tree.map(lambda mean, g: mean + (g * g - mean) / step, squares, gradients)
    update = lambda w, g, mean: w - rate * g / (jnp.sqrt(mean) + 1e-8)  # noqa: E731
    return value, jax.tree.map(update, weights, gradients, squares), squares


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pretrained", action="store_true", help=f"start from {CHECKPOINT}")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    try:
        text = options.text.read_text("utf-8-sig") if options.text else TEXT
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"{options.text} cannot be read as UTF-8: {error}")
    config, weights, encode = pretrained_model() if options.pretrained else random_model()
    tokens = np.int32(encode(text))
    if not tokens.size:
        parser.error(f"{options.text} is empty")

    # The batch is sharded and the weights are not. Nothing else is said about devices.
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    everywhere, by_rows = jax.NamedSharding(mesh, jax.P()), jax.NamedSharding(mesh, jax.P("batch"))
    weights = jax.device_put(weights, everywhere)
    squares = jax.tree.map(jnp.zeros_like, weights)
    step = functools.partial(train_step, config, 5e-5 if options.pretrained else 2e-3)
    step = jax.jit(step, out_shardings=everywhere, donate_argnums=(0, 1))

    rng = np.random.default_rng(0)
    for number in range(1, options.steps + 1):
        starts = rng.integers(tokens.size, size=(mesh.size, 1))
        batch = jax.device_put(tokens.take(starts + np.arange(LENGTH + 1), mode="wrap"), by_rows)
        value, weights, squares = step(weights, squares, batch, min(number, 100))
        print(f"step {number}: loss {value:.3f}", flush=True)


if __name__ == "__main__":
    main()
