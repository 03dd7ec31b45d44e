"""Whether a call shares its rows' prefixes: only where that gains enough, and gives the unshared result."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from ringspan import remedies
from ringspan.errors import PerformanceWarning, UnsupportedError
from ringspan.nn.randomness import has_dropout
from ringspan.schedule.forest import Forest
from ringspan_patches.features.media.deepstack import DEEPSTACK
from ringspan_patches.features.media.encoders import has_media
from ringspan_patches.features.media.merging import MergedStep
from ringspan_patches.features.prefixes.predictions import DistinctPredictions
from ringspan_patches.features.prefixes.search import find_forest, may_save_enough
from ringspan_patches.features.prefixes.shard import ForestShard
from ringspan_patches.model.attention import ring_masks
from ringspan_patches.model.batch import Batch
from ringspan_patches.model.call import Step
from ringspan_patches.model.feature import Feature
from ringspan_patches.model.head.predictions import predictions_for
from ringspan_patches.model.keywords import ROLES, Role
from ringspan_patches.model.layers import kind_of
from ringspan_patches.model.masks import read_mask
from ringspan_patches.model.mixers import mixer_of, padding_matters
from ringspan_patches.model.on_ring import ModelOnRing
from ringspan_patches.model.probe.checks import Findings
from ringspan_patches.model.registry import forward_author, undeclared_hooks
from ringspan_patches.model.shard import Shard

predictions_for.register(ForestShard, DistinctPredictions)


class PrefixSharing(Feature):
    """One model's. All ranks that work on a batch must come to the same answer, or their plans would not fit."""

    def __init__(self, ring: ModelOnRing) -> None:
        self._ring = ring
        self._noisy_modes: set[bool] = set()  # values of `training`, known from forwards that shared and drew
        # A pipeline's stages have different layers, so they settle it for a whole step. None: look at each call.
        self.settled: bool | None = None
        self.has_met_an_obstacle = False

    def unsettle(self) -> None:
        self.settled, self.has_met_an_obstacle = None, False

    def choose_shard(
        self, step: Step, batch: Batch, inputs: Mapping[str, Any], findings: Findings
    ) -> Callable[..., Shard] | None:
        forest = self._forest(step, batch, inputs, findings)
        return None if forest is None else partial(ForestShard, forest, self._refuse_new_noise)

    def _forest(self, step: Step, batch: Batch, inputs: Mapping[str, Any], findings: Findings) -> Forest | None:
        """For the decoder's arguments. With None, the batch runs unshared."""
        if was_embedded := _is_embedded_text(step, inputs):
            inputs = {**inputs, "input_ids": step.inputs["input_ids"], "inputs_embeds": None}
        if not step.options.share_prefixes or self.settled is False or len(batch.doc_lengths) == 1:
            return None
        inputs = step.on_host(inputs)
        ids = inputs.get("input_ids")
        if ids is None or ids.is_meta or _has_vectors(step, inputs):
            return None
        forest = find_forest(batch, _per_token(step, inputs)) if may_save_enough(batch, ids) else None
        if forest is None or self.settled:
            return forest
        obstacle = self._noise(step, findings) or _difference(step, batch, inputs, findings, forest)
        obstacle = obstacle or (self._own_embedding(step) if was_embedded else None)
        if not self._ring.on_any_rank(obstacle is not None, step.device):
            return forest
        self.has_met_an_obstacle = True
        if obstacle:
            warnings.warn(
                f"Sequences of this batch share a prefix, but each is computed in full, because {obstacle}. "
                f"{remedies.option('share_prefixes', False)} silences this warning.",
                PerformanceWarning,
                stacklevel=1,
            )
        return None

    def _refuse_new_noise(self) -> NoReturn:
        """For noise that was switched on after the probe."""
        self._noisy_modes |= {True, self._ring.decoder.training}  # noise in evaluation is there in training too
        raise UnsupportedError(
            "The model has begun to draw random numbers, and sequences that share a prefix got the same draws. Run "
            f"this batch again to compute each sequence in full, or set {remedies.option('share_prefixes', False)}."
        )

    def _noise(self, step: Step, findings: Findings) -> str | None:
        head = self._ring.model.get_output_embeddings()
        modules = *step.survey.decoder_modules, *(head.modules() if isinstance(head, nn.Module) else ())
        if noisy := next(filter(has_dropout, modules), None):
            return f"{step.survey.names[noisy]} has dropout or noise, which differs between sequences"
        if findings.draws or step.decoder.training in self._noisy_modes:
            return "the model draws random numbers, which differ between sequences"
        return None

    def _own_embedding(self, step: Step) -> str | None:
        """Code of the user's between the IDs and the decoder could give each row other vectors."""
        ring = self._ring
        on_the_way = *ring.path, *ring.decoder.get_input_embeddings().modules()
        is_hooked = any(map(undeclared_hooks, on_the_way))
        if is_hooked or not all(map(forward_author, ring.path[:-1])):
            return "a hook or a subclass may change the tokens' embeddings"
        return None


def _is_embedded_text(step: Step, inputs: Mapping[str, Any]) -> bool:
    """A model whose encoders run whole looks the IDs up itself, and hands its decoder vectors."""
    ids, vectors = step.inputs.get("input_ids"), inputs.get("inputs_embeds")
    if ids is None or vectors is None or ids.shape != vectors.shape[:2] or step.decision.runs_user_code:
        return False
    return step.inputs.get("inputs_embeds") is None and not has_media(step.inputs)


def _tensors(inputs: Mapping[str, Any]) -> list[Tensor]:
    """Those that reach the layers."""
    kept = (x for name, x in inputs.items() if ROLES.get(name) not in (Role.BOUNDARY, Role.FOR_THE_LOSS))
    return [x for x in kept if isinstance(x, Tensor)]


def _has_vectors(step: Step, inputs: Mapping[str, Any]) -> bool:
    """Vectors that are equal in two rows must still get a gradient each."""
    shape = inputs["input_ids"].shape
    has_features = inputs.get(DEEPSTACK) is not None and not isinstance(step, MergedStep)
    return has_features or any(x.is_floating_point() or x.shape[:2] != shape for x in _tensors(inputs))


def _per_token(step: Step, inputs: Mapping[str, Any]) -> list[Tensor]:
    return [
        *_tensors(inputs),
        *(map(step.book.contents, step.addresses.values()) if isinstance(step, MergedStep) else ()),
    ]


def _difference(step: Step, batch: Batch, inputs: Mapping[str, Any], findings: Findings, forest: Forest) -> str | None:
    """Why equal tokens at equal positions would give different results in two rows."""
    if batch.is_key is not None:
        return f"its padding is computed too, which {remedies.option('skip_padding', True)} avoids"
    is_causal = getattr(step.decoder.config, "is_causal", True) and inputs.get("is_causal") is not False
    if not (is_causal and findings.is_causal and _is_alike_under_made_masks(batch, inputs, forest)):
        return "the prefix attends to the tokens after it"
    borrowers, lenders = batch.slots[forest.loans[:2]] % batch.length
    for module in step.survey.decoder_modules:
        if (mixer := mixer_of(module)) and (mixer.reads_later_tokens or batch.packed_by_positions_alone):
            return f"{step.survey.names[module]} reads tokens outside the prefix"
        if "shared prefixes" not in kind_of(module).supports:
            return f"{step.survey.names[module]} {kind_of(module).description}"
        if not borrowers.equal(lenders) and _goes_by_column(module, batch):
            return f"the prefixes start in different columns, which matters to {step.survey.names[module]}"
    return None


def _is_alike_under_made_masks(batch: Batch, inputs: Mapping[str, Any], forest: Forest) -> bool:
    """A model around the decoder may have made masks that the probe has not seen, as for images."""
    for made in ring_masks(inputs.get("attention_mask")):
        with suppress(UnsupportedError):  # it is a recurrence's, or attention is about to refuse it
            if not forest.is_alike_under(read_mask(made.function, batch, "")):
                return False
    return True


def _goes_by_column(module: nn.Module, batch: Batch) -> bool:
    mixer = mixer_of(module)
    return (mixer.gathered or padding_matters(module, batch)) if mixer else kind_of(module).reads_token_index
