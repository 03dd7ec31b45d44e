"""A hybrid model that knows nothing of ringspan. Each block has a gated moving average, and then attention."""

import torch
from torch import nn
from transformers import GenerationMixin, LlamaConfig, PreTrainedModel
from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaRotaryEmbedding


class AverageConfig(LlamaConfig):
    model_type = "gated_average"


def moving_average(x, gate, decay):
    """x and gate are [batch, tokens, heads, dim], and decay is [heads]."""
    keep, state, states = gate.sigmoid() * decay.sigmoid()[:, None], 0, []
    for token in range(x.shape[1]):
        states.append(state := keep[:, token] * state + (1 - keep[:, token]) * x[:, token])
    return torch.stack(states, dim=1)


class AverageMixer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.in_proj = nn.Linear(config.hidden_size, 2 * config.hidden_size)
        self.decay = nn.Parameter(torch.linspace(1, 4, config.num_attention_heads))

    def forward(self, hidden_states, padding_mask=None):
        if padding_mask is not None:
            hidden_states = hidden_states * padding_mask[..., None]
        x, gate = self.in_proj(hidden_states).unflatten(-1, (2, len(self.decay), -1)).unbind(2)
        return moving_average(x, gate, self.decay).flatten(2)


class AverageBlock(GradientCheckpointingLayer):
    def __init__(self, config, index):
        super().__init__()
        self.mixer, self.self_attn = AverageMixer(config), LlamaAttention(config, index)
        self.norm = nn.RMSNorm(config.hidden_size)

    def forward(self, hidden_states, attention_mask, padding_mask, rotation):
        hidden_states = hidden_states + self.mixer(hidden_states, padding_mask)
        return hidden_states + self.self_attn(self.norm(hidden_states), rotation, attention_mask)[0]


class AveragePreTrainedModel(PreTrainedModel):
    config: AverageConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = _supports_sdpa = True


class AverageModel(AveragePreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(AverageBlock(config, index) for index in range(config.num_hidden_layers))
        self.rotary_emb = LlamaRotaryEmbedding(config)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        hidden = self.embed_tokens(input_ids)
        if position_ids is None:
            position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)[None]
        mask = create_causal_mask(self.config, hidden, attention_mask, None, position_ids=position_ids)
        padding_mask = create_recurrent_attention_mask(self.config, hidden, attention_mask, None)
        rotation = self.rotary_emb(hidden, position_ids)
        for layer in self.layers:
            hidden = layer(hidden, mask, padding_mask, rotation)
        return BaseModelOutput(last_hidden_state=hidden)


class AverageForCausalLM(AveragePreTrainedModel, GenerationMixin):
    def __init__(self, config):
        super().__init__(config)
        self.model = AverageModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None, **kwargs):
        logits = self.lm_head(self.model(input_ids, attention_mask, position_ids).last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return CausalLMOutput(loss=loss, logits=logits)
