"""Tiny models that are no transformers decoders. Each case gives a model and a function from it to a loss."""

import math
from functools import partial

import torch
import transformers
from torch import nn
from torch.nn import functional as F

from tests.support.models import saved_and_loaded

WIDTH, HEADS, VOCABULARY = 16, 2, 50


def drawn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def tokens(*shape, seed=0):
    return torch.randint(3, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


def with_large_weights(model, scale=0.1):
    """Zeros would hide whatever they multiply, and near-uniform attention would hide mask errors."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=scale)
    return model.train()


# Hand-written


class SelfAttention(nn.Module):
    def __init__(self, by_matmul, most_tokens):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("seen", torch.ones(1, 1, most_tokens, most_tokens).tril() if by_matmul else None)

    def forward(self, x):
        batch, length, _ = x.size()
        q, k, v = (each.view(batch, length, HEADS, -1).transpose(1, 2) for each in self.qkv(x).split(WIDTH, dim=2))
        if self.seen is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
            y = scores.masked_fill(self.seen[:, :, :length, :length] == 0, -math.inf).softmax(-1) @ v
        return self.out(y.transpose(1, 2).contiguous().view(batch, length, WIDTH))


class Block(nn.Module):
    def __init__(self, *arguments):
        super().__init__()
        self.norms, self.attention = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in "ab"), SelfAttention(*arguments)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        x = x + self.attention(self.norms[0](x))
        return x + self.mlp(self.norms[1](x))


class SmallGpt(nn.Module):
    def __init__(self, by_matmul=False, most_tokens=64):
        super().__init__()
        self.trunk = nn.ModuleDict(
            {
                "tokens": nn.Embedding(VOCABULARY, WIDTH),
                "positions": nn.Embedding(most_tokens, WIDTH),
                "layers": nn.ModuleList(Block(by_matmul, most_tokens) for _ in range(2)),
            }
        )
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.trunk.tokens.weight = self.head.weight

    def forward(self, ids, targets=None):
        x = self.trunk.tokens(ids) + self.trunk.positions(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.trunk.layers:
            x = layer(x)
        logits = self.head(x)
        return logits, None if targets is None else F.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))


def _gpt_loss(ids, model):
    return model(ids, ids.roll(-1, 1))[1]


def gpt(length=41, batch=3, by_matmul=False):
    return with_large_weights(SmallGpt(by_matmul, length)), partial(_gpt_loss, tokens(batch, length))


def _squares(inputs, model):
    output = model(**inputs)
    output = output if torch.is_tensor(output) else output[0]
    return (output - drawn(*output.shape, seed=9).to(output)).square().mean()


def torch_encoder(length=41, batch=3, batch_first=True, masked=True):
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32, dropout=0.0, batch_first=batch_first)
    inputs = {"src": drawn(batch, length, WIDTH) if batch_first else drawn(length, batch, WIDTH)}
    if masked:
        inputs["src_key_padding_mask"] = ~_real(batch, length).bool()
    return with_large_weights(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)), partial(_squares, inputs)


def torch_transformer(length=41, batch=3):
    model = nn.Transformer(WIDTH, HEADS, 2, 2, 32, dropout=0.0, batch_first=True)
    causal = model.generate_square_subsequent_mask(length - 12)
    inputs = {"src": drawn(batch, length, WIDTH), "tgt": drawn(batch, length - 12, WIDTH, seed=1), "tgt_mask": causal}
    return with_large_weights(model), partial(_squares, inputs)


# transformers


def _own_loss(batch, model):
    return model(**batch).loss


def _real(batch, length):
    return (torch.arange(length) < length - 7 * torch.arange(batch)[:, None]).long()


def _loaded(kind, auto, attention=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **settings)
    return saved_and_loaded(with_large_weights(auto.from_config(config, attn_implementation=attention))).train()


_T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": HEADS, "dropout_rate": 0.0}
_BART = {"d_model": WIDTH, "dropout": 0.0} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": HEADS, "ffn_dim": 32}.items()
}
_BERT = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "intermediate_size": 32}
_GEMMA = _BERT | {"num_key_value_heads": 1, "head_dim": 8, "sliding_window": 9, "vocab_size": VOCABULARY}
_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}


def seq2seq(kind, length=41, batch=3, target=23, attention=None, padded=True):
    settings = {
        "t5": _T5,
        "bart": _BART | {"max_position_embeddings": length},
        "t5gemma": {"encoder": dict(_GEMMA), "decoder": dict(_GEMMA)},
    }[kind]
    model = _loaded(kind, transformers.AutoModelForSeq2SeqLM, attention, **settings, **_IDS)
    inputs = {"input_ids": tokens(batch, length), "labels": tokens(batch, target, seed=1)}
    inputs["labels"][0, -2:] = -100
    return model, partial(_own_loss, inputs | ({"attention_mask": _real(batch, length)} if padded else {}))


def whisper(length=41, batch=3, target=23):
    sizes = {"num_mel_bins": 6, "max_source_positions": length, "max_target_positions": 32}
    model = _loaded("whisper", transformers.AutoModelForSpeechSeq2Seq, **_BART, **_IDS, **sizes)
    return model, partial(_own_loss, {"input_features": drawn(batch, 6, 2 * length), "labels": tokens(batch, target)})


def wav2vec2(length=41, batch=3, norm="group"):
    front_end = {"conv_dim": (8, 8, 8), "conv_stride": (5, 2, 2), "conv_kernel": (10, 3, 2), "feat_extract_norm": norm}
    rates = "hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop", "mask_time_prob"
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    settings = _BERT | front_end | positions | dict.fromkeys(rates, 0.0) | {"do_stable_layer_norm": norm == "layer"}
    model = _loaded("wav2vec2", transformers.AutoModelForCTC, vocab_size=VOCABULARY, **settings)
    inputs = {"input_values": drawn(batch, 20 * length + 13), "labels": tokens(batch, 5)}
    return model, partial(_own_loss, inputs | {"attention_mask": _real(batch, 20 * length + 13)})


def vit(length=41, batch=3):
    side = 4 * math.isqrt(length)
    model = _loaded("vit", transformers.AutoModelForImageClassification, image_size=side, patch_size=4, **_BERT)
    return model, partial(_own_loss, {"pixel_values": drawn(batch, 3, side, side), "labels": torch.arange(batch) % 2})


# diffusers. `length` is about the number of video or image tokens.


def _diffusers(name, **settings):
    import diffusers

    return with_large_weights(getattr(diffusers, name)(num_attention_heads=HEADS, **settings))


def _text(batch):
    return {"encoder_hidden_states": drawn(batch, 7, 12, seed=1), "timestep": torch.arange(batch) * 300.0 + 10}


def wan(length=41, batch=3):
    sizes = {"attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_dim": 12, "freq_dim": 8}
    model = _diffusers("WanTransformer3DModel", ffn_dim=32, num_layers=2, rope_max_seq_len=length, **sizes)
    return model, partial(_squares, {"hidden_states": drawn(batch, 4, length // 15 + 1, 6, 10), **_text(batch)})


def flux(length=41, batch=3):
    sizes = {"attention_head_dim": 12, "in_channels": 4, "joint_attention_dim": 12, "pooled_projection_dim": 5}
    model = _diffusers("FluxTransformer2DModel", num_layers=1, num_single_layers=2, axes_dims_rope=(4, 4, 4), **sizes)
    places = {"img_ids": tokens(length, 3).float(), "txt_ids": torch.zeros(7, 3), "pooled_projections": drawn(batch, 5)}
    return model, partial(_squares, {"hidden_states": drawn(batch, length, 4), **_text(batch), **places})


def hunyuan_video(length=41, batch=3):
    sizes = {"attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "text_embed_dim": 12}
    layers = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = _diffusers(
        "HunyuanVideoTransformer3DModel", pooled_projection_dim=5, rope_axes_dim=(4, 4, 4), **sizes, **layers
    )
    inputs = {"hidden_states": drawn(batch, 4, length // 15 + 1, 6, 10), "pooled_projections": drawn(batch, 5)}
    inputs |= {"encoder_attention_mask": torch.arange(7) < 7 - torch.arange(batch)[:, None], "guidance": drawn(batch)}
    return model, partial(_squares, inputs | _text(batch))


def ltx(length=41, batch=3):
    sizes = {"attention_head_dim": 12, "in_channels": 4, "out_channels": 4, "caption_channels": 12}
    model, frames = (
        _diffusers("LTXVideoTransformer3DModel", cross_attention_dim=24, num_layers=2, **sizes),
        length // 15 + 1,
    )
    inputs = {"hidden_states": drawn(batch, frames * 15, 4), "num_frames": frames, "height": 3, "width": 5}
    inputs["encoder_attention_mask"] = (torch.arange(7) < 7 - torch.arange(batch)[:, None]).long()
    return model, partial(_squares, inputs | _text(batch))


def wan_with_lora(**sizes):
    from peft import LoraConfig

    model, loss = wan(**sizes)
    targets = ["to_q", "to_v", "to_out.0", "patch_embedding"]
    model.requires_grad_(False).add_adapter(LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    return model, loss


CASES = {
    "gpt": gpt,
    "gpt by matmul": partial(gpt, by_matmul=True),
    "torch encoder": torch_encoder,
    "torch encoder, tokens first": partial(torch_encoder, batch_first=False, masked=False),
    "torch transformer": torch_transformer,
    "t5": partial(seq2seq, "t5"),
    "t5, unpadded": partial(seq2seq, "t5", padded=False),
    "t5, eager, short target": partial(seq2seq, "t5", attention="eager", target=3),
    "bart": partial(seq2seq, "bart"),
    "bart, short target": partial(seq2seq, "bart", target=3),
    "t5gemma": partial(seq2seq, "t5gemma", attention="eager"),
    "whisper": whisper,
    "wav2vec2": wav2vec2,
    "wav2vec2, layer norm": partial(wav2vec2, norm="layer"),
    "vit": vit,
    "wan": wan,
    "wan with lora": wan_with_lora,
    "flux": flux,
    "hunyuan video": hunyuan_video,
    "ltx": ltx,
}


def case(name, **sizes):
    torch.manual_seed(0)
    return CASES[name](**sizes)
