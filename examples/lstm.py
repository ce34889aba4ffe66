"""An LSTM language model, as an example of training your own module.

From this folder:

    ivme-train model._target_=lstm.LSTM model.layers=1 model.arguments.hidden=256 steps=200

Muon steps its matrices, and AdamW its embedding and biases.
"""

import torch
from torch import Tensor, nn

import ivme_train
from ivme_train.config.model import ModelConfig


class LSTM(ivme_train.Model):
    def __init__(self, config: ModelConfig, hidden: int = 256) -> None:
        """`config` is the `model` section, and `model.arguments` gives the rest."""
        super().__init__(config)
        self.embed = nn.Embedding(config.vocab_size, config.width)
        nn.init.normal_(self.embed.weight, std=config.init_std)
        self.lstm = nn.LSTM(config.width, hidden, config.layers, batch_first=True)
        self.dropout = nn.Dropout(config.dropout)
        self.out = nn.Linear(hidden, config.width)
        self.norm = nn.LayerNorm(config.width)

    @property
    def head(self) -> Tensor:
        """[vocabulary, width]. This one is tied to the embedding."""
        return self.embed.weight

    def hidden_states(self, ids: Tensor, positions: Tensor | None = None) -> Tensor:
        """[batch, time] to [batch, time, width]. It does not separate packed conversations."""
        states, _ = self.lstm(torch.rms_norm(self.embed(ids), self.head.shape[1:]))
        return self.norm(self.out(self.dropout(states)))
