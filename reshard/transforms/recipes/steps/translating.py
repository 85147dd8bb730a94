"""The step that gives a declared family another framework's names."""

from __future__ import annotations

from reshard.transforms.recipes.run import Run
from reshard.transforms.recipes.steps.base import Step


class Translate(Step, frozen=True, kw_only=True):
    translate: str  # the framework
    to_hf: bool = True
    whole_run: bool = False  # the framework keeps its model under no key of its own, by which a user could select it

    def apply(self, run: Run) -> None:
        framework = run.frameworks(self.translate)
        (framework.to_hf if self.to_hf else framework.from_hf)(run)

    def inverse(self) -> Step:
        return self.changed_to(Translate, to_hf=not self.to_hf)
