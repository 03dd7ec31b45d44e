"""Keeping what the probe found for as long as it holds."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ringspan.nn.intercept import plain_method
from ringspan_patches.model.attention import NeedsGeneralPath, RingConfig, naming_the_ring
from ringspan_patches.model.probe.checks import Findings, probe
from ringspan_patches.model.probe.trial import TrialRunner
from ringspan_patches.model.survey import Survey


class FindingsCache:
    """The probe runs again for each mode, and whenever modules have been added or replaced.

    All ranks that share sharded weights must probe in the same step, so nothing that may differ between them counts.
    """

    def __init__(self) -> None:
        self._modules: list[nn.Module] = []
        self._by_mode: dict[tuple[bool, ...], Findings | str] = {}  # or why it needs the general path

    def is_current(self, survey: Survey) -> bool:
        return self._modules == list(survey.names)

    def restart(self, survey: Survey) -> None:
        self._modules, self._by_mode = list(survey.names), {}

    def objection(self) -> str | None:
        """Why the probe has sent this model's stock code down the general path, if it has."""
        return next((found for found in self._by_mode.values() if isinstance(found, str)), None)

    def look_up(self, decoder: Any, survey: Survey, like: Mapping[str, Any]) -> Findings:
        if not self.is_current(survey):
            self.restart(survey)
        mode = tuple(module.training for module in survey.decoder_modules)
        if is_new := mode not in self._by_mode:
            try:
                with naming_the_ring(survey.decoder_modules):
                    self._by_mode[mode] = probe(TrialRunner(decoder, plain_method(decoder), survey), like)
            except NeedsGeneralPath as finding:
                self._by_mode[mode] = str(finding)
        if isinstance(findings := self._by_mode[mode], str):
            raise NeedsGeneralPath(findings)
        layer: Any
        for layer in findings.attention_layers:
            is_view = isinstance(layer.config, RingConfig)
            if is_new or not is_view:
                layer.config = RingConfig(layer.config.plain if is_view else layer.config, self._modules.index(layer))
        return findings
