"""A retrieval model of your own: a GRU over the history. From the checkout's root:

rankline train events.csv --out runs/gru --set retrieval.model=examples.own_model:OwnModel
rankline export runs/gru --repository model_repository
"""

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rankline.models import SequenceEncoder, SequenceInput, Sequences


class OwnModel(SequenceEncoder):
    class Config(SequenceEncoder.Config):
        # --set retrieval.state_size=32
        state_size: int = Field(64, ge=1)

    # The constructor gets the settings, and the sizes of the data, that it names.
    def __init__(
        self,
        items: int,
        event_types: int,
        width: int,
        max_length: int,
        dropout: float,
        state_size: int,
    ) -> None:
        super().__init__()
        self.input = SequenceInput(items, width, max_length, event_types, dropout)
        self.gru = nn.GRU(width, state_size, batch_first=True)
        self.output = nn.Linear(state_size, width)

    def forward(self, sequences: Sequences, users: Tensor | None = None) -> Tensor:
        """The user's unit vector after each event. It must not depend on later ones."""
        events = self.input(sequences)
        return functional.normalize(events + self.output(self.gru(events)[0]), dim=-1)
