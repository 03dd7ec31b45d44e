"""What runs around transformers' own loop of generation, on every rank.

    prepare the inputs  ->  forward  ->  process the logits, draw  ->  stopping rules  ->  streamer
    the ring's cache        prefill      each rank for itself          the first rank's tokens, and
    goes in                 or decode                                  then its decision to stop

Every rank draws, so each one's generators move on as under plain `generate`. Only the first rank's draw counts.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, StoppingCriteriaList

from ringspan.errors import UnsupportedError
from ringspan.nn.intercept import Method, intercepting, swapped
from ringspan.nn.randomness import seeded
from ringspan_patches.features.generation.cache import RingCache
from ringspan_patches.features.generation.decode import DecodeStep
from ringspan_patches.features.generation.prefill import Prefill
from ringspan_patches.model.attention import naming_the_ring
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.keywords import CACHE_NAMES
from ringspan_patches.model.on_ring import ModelOnRing, Unsharded
from ringspan_patches.model.survey import Survey


class Loop:
    """One call of `generate`."""

    def __init__(self, ring: ModelOnRing, device: torch.device, streamer: Any) -> None:
        self.ring, self.device, self.streamer = ring, device, streamer
        self.survey = Survey(ring.root, ring.decoder)
        self.cache: RingCache | None = None
        self.tokens: Tensor | None = None  # [rows]: the first rank's latest
        self._cache_name = min(CACHE_NAMES & ring.arguments_of_decoder(), default="past_key_values")
        self._seed = self._seed_for_dropout()

    @contextmanager
    def attached(self) -> Iterator[None]:
        model = self.ring.model
        with ExitStack() as stack:
            stack.enter_context(intercepting(model, self._prepare_inputs, "prepare_inputs_for_generation"))
            stack.enter_context(intercepting(model, self._forward))
            stack.enter_context(intercepting(model, self._stopping_rules, "_get_stopping_criteria"))
            for module in self.survey.decoder_modules:  # older transformers would take the cache away from those
                if vars(module).get("gradient_checkpointing"):
                    stack.enter_context(swapped(module, "gradient_checkpointing", False))
            yield

    def _prepare_inputs(self, model: Any, prepare: Method, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The ring's cache takes the place of the loop's, and marks the forward as one of the loop's own."""
        given = [name for name, value in kwargs.items() if isinstance(value, Cache)]
        inputs = prepare(*args, **kwargs | dict.fromkeys(given if self.cache is not None else (), self.cache))
        # A model may drop its cache where its RoPE changes, and the loop then passes the whole rows again.
        if self.cache is None or not (inputs.get("use_cache", True) and any(x is self.cache for x in inputs.values())):
            self.cache = RingCache(self.ring.decoder.config, self.ring.transport)
            if inputs.get("attention_mask") is not None:  # it goes on growing in a replica that has finished
                inputs["attention_mask"] = inputs["attention_mask"][:, : tokens_of(inputs).shape[1]]
        # The loop passes the tokenizer of `stop_strings` on to the model, where it would reach attention.
        inputs = {name: value for name, value in inputs.items() if name not in (*CACHE_NAMES, "tokenizer")}
        if getattr(self.ring.decoder.config, "output_router_logits", False):  # for a loss that nobody reads
            inputs["output_router_logits"] = False
        return inputs | {self._cache_name: self.cache}

    def _forward(self, model: Any, forward: Method, /, *args: Any, **kwargs: Any) -> Any:
        ring, cache = self.ring, kwargs.get(self._cache_name)
        if not isinstance(cache, RingCache):  # a logits processor calls the model, as outside generation
            return forward(*args, **kwargs)
        if not cache.length:
            del kwargs[self._cache_name]
            with intercepting(ring.decoder, Prefill(ring, cache, self._cache_name)):
                return forward(*args, **kwargs | {"use_cache": False})
        cache.begin_step()
        with ExitStack() as stack:
            stack.enter_context(ring.run(Unsharded()))
            stack.enter_context(naming_the_ring(self.survey.decoder_modules))
            stack.enter_context(DecodeStep(ring, self.survey.names, cache).running())
            if self._seed is not None:  # the ranks' queries must be equal, and so must their dropout
                stack.enter_context(seeded(self._seed + cache.length, self.device))
            outputs = forward(*args, **kwargs)
        cache.end_step()
        return outputs

    def _seed_for_dropout(self) -> int | None:
        """The first rank's next draw, which it does not use up. None if nothing is in training mode."""
        if not self.ring.on_any_rank(any(module.training for module in self.survey.decoder_modules), self.device):
            return None
        generator = torch.Generator().set_state(torch.get_rng_state())
        return int(self.ring.first_ranks(torch.randint(2**62, (), generator=generator, device="cpu"), self.device))

    def _stopping_rules(self, model: Any, make: Method, /, *args: Any, **kwargs: Any) -> StoppingCriteriaList:
        return _FollowTheFirstRank(make(*args, **kwargs), self)

    def require_use(self) -> None:
        if self.tokens is None:
            raise UnsupportedError(
                f"{type(self.ring.model).__name__}.generate does not run transformers' loop on the model itself, so it "
                "has not used the ring. Use model.generate, which runs unsharded on each rank."
            )


class _FollowTheFirstRank(StoppingCriteriaList):
    """The loop asks its stopping rules as soon as it has appended the new tokens, so they can still be replaced."""

    def __init__(self, rules: StoppingCriteriaList, loop: Loop) -> None:
        super().__init__(rules)
        self._loop = loop

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        loop = self._loop
        input_ids[:, -1] = loop.tokens = loop.ring.first_ranks(input_ids[:, -1], loop.device)
        if loop.streamer is not None:
            loop.streamer.put(loop.tokens.cpu())
        return loop.ring.first_ranks(super().__call__(input_ids, scores, **kwargs).long(), loop.device).bool()


class StreamsOnlyThePrompt:
    """The loop would go on to hand a streamer this rank's own draws. `_FollowTheFirstRank` streams the right ones."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._has_begun = streamer, False

    def put(self, value: Tensor) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._streamer.put(value)

    def end(self) -> None:
        self._streamer.end()
