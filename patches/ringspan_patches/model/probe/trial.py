"""One trial run of a decoder, in which attention looks at a single token."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from ringspan.attention.operands import Operands
from ringspan.kernels.base import Scoring
from ringspan.nn.intercept import Method
from ringspan.nn.randomness import undoing_draws
from ringspan.nn.state import leaving_no_trace
from ringspan_patches.model.attention import DecoderRun, NeedsGeneralPath
from ringspan_patches.model.batch import tokens_of
from ringspan_patches.model.masks import MaskFunction
from ringspan_patches.model.probe.determinism import DeterministicMode
from ringspan_patches.model.survey import Survey

Measure = Callable[[Tensor], Any]  # of a tensor [tokens, features]
Hook = Callable[[nn.Module, Any, Any, Any], Any]  # a forward hook that takes keywords


class Trial(DecoderRun):
    """`results` has the measure of each q, k and v that attention was given, and then of the decoder's output.

    Only the first row is measured.
    """

    def __init__(self, names: dict[nn.Module, str], columns: Tensor, rows: int, measure: Measure) -> None:
        super().__init__(names, columns)
        self.rows, self.measure = rows, measure
        self.attention_layers: list[nn.Module] = []
        self.masks: list[MaskFunction] = []
        self.results: list[Any] = []
        self.has_dropout = False  # in attention

    def attend(self, module: nn.Module, mask: MaskFunction, operands: Operands, scoring: Scoring) -> Tensor:
        q, k, v = operands.q, operands.k, operands.v
        self.attention_layers.append(module)
        self.masks.append(mask)
        self.has_dropout |= scoring.dropout > 0
        self.results += [self.measure(x[0].flatten(1)) for x in (q, k, v)]
        return v.repeat_interleave(q.shape[2] // v.shape[2], dim=2)


class TrialRunner:
    """Runs trials on one decoder, in the mode that it is in, and leaves it as it was."""

    def __init__(self, decoder: Any, forward: Method, survey: Survey) -> None:
        self.decoder, self.forward, self.survey = decoder, forward, survey
        self._quiet: DeterministicMode | None = DeterministicMode()

    @property
    def draws(self) -> bool:
        """Whether a trial so far has drawn random numbers."""
        return self._quiet is not None and self._quiet.draws

    def run(
        self,
        inputs: dict[str, Tensor],
        measure: Measure = torch.clone,
        hook: Hook | None = None,
        marked: Iterable[int] = (),
    ) -> Trial:
        """`hook` goes on every module. The embeddings of the last row's `marked` tokens are NaN."""
        device, (rows, length) = tokens_of(inputs).device, tokens_of(inputs).shape[:2]
        inputs = {name: x.to(device) for name, x in inputs.items()}
        columns = inputs.get("position_ids", torch.arange(length, device=device)[None])[0]
        trial, modules = Trial(self.survey.names, columns, rows, measure), self.survey.decoder_modules

        def mark(embeddings: Tensor) -> Tensor:
            embeddings = embeddings.clone()
            embeddings[-1, list(marked)] = torch.nan
            return embeddings

        with ExitStack() as stack:
            if hook:
                for module in modules:
                    stack.enter_context(module.register_forward_hook(hook, with_kwargs=True))
            if marked and "input_ids" in inputs:
                stack.enter_context(self.decoder.get_input_embeddings().register_forward_hook(lambda *x: mark(x[2])))
            elif marked:
                inputs["inputs_embeds"] = mark(inputs["inputs_embeds"])
            stack.enter_context(leaving_no_trace(modules))
            stack.enter_context(undoing_draws(device))
            with trial.running(), torch.compiler.set_stance("force_eager"), self._quiet or nullcontext():
                hidden = self._forward(inputs)
        # It slows every operator, and a library's layers do the same on any row as on the first.
        if self._quiet and not self._quiet.has_work:
            self._quiet = None
        trial.results.append(measure(hidden[0].flatten(1)))
        return trial

    def _forward(self, inputs: dict[str, Tensor]) -> Tensor:
        try:
            return self.forward(**inputs, use_cache=False)[0]
        except (AttributeError, TypeError, LookupError) as error:
            raise NeedsGeneralPath(
                f"{self.survey.names[self.decoder]} applies the attention mask itself, or fails when it is given "
                f"position IDs and the ring's mask: {error!r}"
            ) from error
