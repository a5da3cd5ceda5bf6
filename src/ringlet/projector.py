"""Chooses a model's projector, and prepares the cutting of pictures for it. Private."""

from typing import TYPE_CHECKING

from ringlet.config import EngineConfig
from ringlet.errors import InputError, ModelError
from ringlet.hub.locate import locate_projector
from ringlet.hub.projectors import projectors_beside
from ringlet.progress import note
from ringlet.text import Vocabulary
from ringlet.weights import WeightFile

if TYPE_CHECKING:
    from ringlet.media.tiler import Tiler


def open_projector(
    model: WeightFile, vocabulary: Vocabulary, config: EngineConfig, *, is_split: bool = False
) -> "tuple[WeightFile, Tiler] | None":
    """Open the projector that the user named, or else the first beside the model that suits it."""
    if config.no_mmproj:
        return None
    if config.mmproj:
        if is_split:
            raise InputError("A model that sees runs in one process; leave out --mmproj or --split.")
        return _opened(WeightFile(locate_projector(config.mmproj)), model, vocabulary, config)
    for path in projectors_beside(model.path):
        if is_split:
            note("With --split the model cannot see, so its projector is left out.")
            break
        try:
            return _opened(WeightFile(path), model, vocabulary, config)
        except ModelError as error:
            note(f"A projector is left out. {error}")
    if config.image_min_tokens or config.image_max_tokens:
        note("The model has no projector, so the limits on a picture's tokens have no effect.")
    return None


def _opened(
    projector: WeightFile, model: WeightFile, vocabulary: Vocabulary, config: EngineConfig
) -> "tuple[WeightFile, Tiler]":
    from ringlet.media.tiler import Tiler
    from ringlet.models.vision import open_encoder

    encoder = open_encoder(projector, model, config)
    if missing := [text for text in encoder.processor.markers if text not in vocabulary.special_tokens]:
        raise ModelError(
            f"{projector.path} needs the token {missing[0]}, which the model lacks; name its own."
        )
    note(f"Pictures are read by {projector.path.name}.")
    for limit in encoder.ignored_limits:
        if getattr(config, limit):
            note(f"This model sizes its pictures itself, so --{limit.replace('_', '-')} has no effect.")
    return projector, Tiler(encoder.processor, mrope=encoder.mrope, bidirectional=encoder.bidirectional)
