"""`Plugin`: the state and the start-up decisions that the SGLang and vLLM plug-ins share.

On a release that a feature was tested with, the feature's patches are used as soon as they fit.
On any other release, a top-k or a scorer is used only after it has passed a start-up trial.
"""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, cast

import torch
import torch.distributed as dist

from dsa_runtime.adapters.engines.coverage import (
    LayerCoverage,
    ModelCoverage,
    OurRole,
    Rule,
    find_coverage,
    report,
)
from dsa_runtime.adapters.engines.indexers import EngineIndexers, ScoringHooks, why_gpu_is_unusable
from dsa_runtime.adapters.engines.monitor import StepMonitor
from dsa_runtime.adapters.engines.patches import (
    Feature,
    Function,
    Patch,
    Untested,
    adapted,
    put_in_place,
    release_of,
)
from dsa_runtime.adapters.engines.verifier import gathered
from dsa_runtime.adapters.finding import engine_version, find
from dsa_runtime.config.plugin import PluginConfig
from dsa_runtime.errors import UnavailableError

Trial = Callable[[], Iterable[str]]
"""Calls the engine's function in some steps, and yields each step's name after it has run."""

_GRAPH = "torch.cuda:CUDAGraph"
GRAPHS = Feature(
    "following CUDA graphs",
    (),
    Untested.USED,
    "steps are not counted or checked",
    (
        Patch(f"{_GRAPH}.capture_begin", StepMonitor.capture_begin, "start a graph's calls"),
        Patch(f"{_GRAPH}.capture_end", StepMonitor.capture_end, "store them on the graph"),
        Patch(f"{_GRAPH}.replay", StepMonitor.replay, "count them again"),
    ),
)
_log = logging.getLogger(__name__)


class Plugin:
    """One for each of an engine's processes."""

    def __init__(self, distribution: str, config: PluginConfig) -> None:
        self.distribution, self.config = distribution, config
        self.indexers = EngineIndexers(config)
        self.monitor, self.verifier = self.indexers.monitor, self.indexers.verifier
        self.needed_by = (
            "DSA_RUNTIME_PLUGIN=strict" if config.strict else "recording" if config.record else None
        )
        """What the user asked for that works only if every selection is ours."""
        self.group: Any = None
        """The engine's TP group, once a model is loaded."""
        self._release = release_of(distribution)
        self._why_unpatched: dict[
            str, str | None
        ] = {}  # by feature, once we have tried to apply it
        self._trials: dict[str, str | None] = {}
        self._switched_on: set[str] = set()
        self._main: set[str] = set()  # on before any model is loaded
        self._supporting: set[str] = set()  # on whenever we cover a model
        self._covers_a_model = self._before_trials = False

    def is_tested(self, feature: Feature) -> bool:
        return self._release in feature.tested

    def apply(self, feature: Feature, owner: object, *, on: bool = True) -> str | None:
        """Patch the engine with `owner`'s hooks, once. Returns why the patches do not fit, or None.

        Args:
            on: if False, the patches call the engine's own functions until a later call.
        """
        if feature.name not in self._why_unpatched:
            try:
                feature.check()
            except UnavailableError as error:
                self._why_unpatched[feature.name] = str(error)
                self.warn(f"{feature.without}, because {error}")
            else:
                self._why_unpatched[feature.name] = None
                for patch in feature.patches:
                    ours = self._replacement(feature, patch, owner)
                    put_in_place(patch.target, ours, patch.everywhere)
        if on and self._why_unpatched[feature.name] is None:
            self._switched_on.add(feature.name)
        return self._why_unpatched[feature.name]

    def require(self, feature: Feature, owner: object) -> bool:
        """As `apply`, for a feature without which the plug-in is off. Returns whether it fits."""
        if why := self.apply(feature, owner):
            self._stop_if_needed(feature, why)
        return why is None

    def do_without(self, feature: Feature, why: str) -> None:
        """For an engine that is so different that a required feature's hooks cannot be made."""
        self.warn(f"{feature.without}, because {why}")
        self._stop_if_needed(feature, why)

    def apply_main_topk(self, feature: Feature, owner: object) -> bool:
        """Apply an engine's main top-k before any model is loaded. Returns whether it fits."""
        self._main.add(feature.name)
        why = self.apply(feature, owner, on=self.is_tested(feature))
        # A deterministic mode needs us only for a model with an indexer, which we do not know yet.
        if why and (self.config.strict or self.config.record):
            self._stop_if_needed(feature, why)
        return why is None

    def apply_main_scorer(self, feature: Feature, owner: ScoringHooks) -> bool:
        """As `apply_main_topk`, for an engine's main scorer."""
        self._main.add(feature.name)
        if self.is_tested(feature):
            owner.why_untrusted = None
        return self.apply(feature, owner, on=owner.why_untrusted is None) is None

    def record(self, feature: Feature, scorer: Feature, make_owner: Callable[..., object]) -> None:
        """Apply the recording hooks if the user asked for them. They observe `scorer`'s hooks."""
        if self.config.record:
            if why := self._why_unpatched[scorer.name]:
                self._stop_if_needed(feature, why)
            self.require(feature, make_owner(self.config, self.indexers))

    def apply_supporting(self, feature: Feature, owner: object) -> None:
        """Apply a feature that selects nothing itself, and is on only while we cover a model."""
        usable = self.is_tested(feature) or feature.untested is Untested.USED
        if usable and self.apply(feature, owner) is None:
            self._supporting.add(feature.name)

    def cover(
        self,
        model: torch.nn.Module,
        rules: Mapping[str, Rule],
        device: torch.device,
        exceptions: Callable[[], Iterable[str]],
    ) -> ModelCoverage:
        """`find_coverage` on this device. `exceptions` gives those that hold for every layer."""

        def on_device(rule: Rule, layer: Any) -> LayerCoverage:
            why = why_gpu_is_unusable(device, self.config.kernels)
            try:
                found = LayerCoverage(OurRole.NOTHING, why) if why else rule(layer)
            except (AttributeError, KeyError, TypeError) as error:
                why = f"{type(layer).__name__} is not as we know it ({error!r})"
                found = LayerCoverage(OurRole.NOTHING, why)
            if why and self.needed_by is not None:
                raise UnavailableError(f"{self.needed_by} needs dsa-runtime, but {why}")
            if found.role is OurRole.NOTHING:
                return LayerCoverage(OurRole.NOTHING, found.why)
            return found._replace(exceptions=(*found.exceptions, *exceptions()))

        wrapped = {name: functools.partial(on_device, rule) for name, rule in rules.items()}
        return find_coverage(model, wrapped)

    def use_topk(
        self, feature: Feature, owner: object, trial: Trial | None, why: str = ""
    ) -> LayerCoverage:
        """Switch on a top-k that a layer needs, if it can be trusted. `why` we do not score."""
        if failure := self.apply(feature, owner) or self._distrust(feature, trial):
            self._switched_on.discard(feature.name)
            self._stop_if_needed(feature, failure)
            return LayerCoverage(OurRole.NOTHING, failure)
        return LayerCoverage(OurRole.SELECTS, why)

    def use_scorer(
        self,
        feature: Feature,
        owner: ScoringHooks,
        trial: Trial | None,
        why_engine_scores: Callable[[], str | None],
    ) -> str | None:
        """Let a layer's hooks score, if they can and are trusted. Returns why not, or None."""
        if why := self.apply(feature, owner):
            return why
        try:
            if why := why_engine_scores():
                return why
        except AttributeError as error:
            why = owner.why_untrusted = f"the layer is not as we know it ({error})"
            return why
        earlier, owner.why_untrusted = owner.why_untrusted, None
        why = self._distrust(feature, trial)
        owner.why_untrusted = earlier if self._before_trials else why
        return why

    @contextlib.contextmanager
    def before_trials(self) -> Iterator[None]:
        """Within the block, `use_topk` and `use_scorer` answer as if every trial had passed."""
        self._before_trials, earlier = True, set(self._switched_on)
        try:
            yield
        finally:
            self._before_trials, self._switched_on = False, earlier

    def model_started(
        self,
        model: torch.nn.Module,
        coverage: ModelCoverage,
        device: torch.device,
        *,
        target_config: Any,
        replica: int,
    ) -> None:
        """Report what we cover, and prepare to follow the model's steps.

        Args:
            target_config: the model's transformers config, or None for a draft model.
            replica: the engine's data-parallel rank.
        """
        covers = any(layer.role is not OurRole.NOTHING for _, layer in coverage)
        self._covers_a_model |= covers
        if self._covers_a_model:
            self._switched_on |= self._supporting
        else:  # a model that we do not know may call the engine's main top-k, and must not get ours
            self._switched_on -= self._main | self._supporting
        if coverage or target_config is not None:
            sync = self.indexers.sync if self.group.world_size > 1 else "replicated"
            report(self.distribution, model, coverage, sync, device, strict=self.config.strict)
        if coverage and target_config is not None and not self.apply(GRAPHS, self.monitor):
            rank = dist.get_rank() if dist.is_initialized() else 0
            self.verifier.labels = {"rank": str(rank), "dp_rank": str(replica)}
            self.monitor.expect(coverage, target_config, self.verifier.labels)

    def warn(self, message: str) -> None:
        _log.warning("dsa-runtime in %s: %s", engine_version(self.distribution), message)

    def _distrust(self, feature: Feature, trial: Trial | None) -> str | None:
        """Why a feature that fits cannot be trusted on this release. A collective on `group`."""
        if self.is_tested(feature):
            return None
        if feature.untested is Untested.UNUSED or trial is None:
            tested = " and ".join(feature.tested)
            return f"{feature.name} is tested only on {tested}, and has no start-up trial"
        if feature.name not in self._trials and not self._before_trials:
            with self.indexers.on_this_rank_alone():
                failure = self.verifier.trial(trial)
            # The ranks must agree, or some would wait in collectives that the others skip.
            failed = gathered(torch.tensor([int(failure is not None)]), self.group)
            if failure is None and failed.any():
                failure = f"the trial failed on rank {int(failed.argmax())} of the TP group"
            self._trials[feature.name] = failure
            passed = f"{feature.name} passed its start-up trial on this untested release"
            self.warn(f"{feature.without}, because {failure}" if failure else passed)
        return self._trials.get(feature.name)

    def _stop_if_needed(self, feature: Feature, why: str) -> None:
        if self.needed_by is not None:
            raise UnavailableError(
                f"dsa-runtime cannot attach to {engine_version(self.distribution)}, which "
                f"{self.needed_by} needs: {why}. Install {self.distribution} "
                f"{' or '.join(feature.tested)}, or unset DSA_RUNTIME_PLUGIN to run without it"
            )

    def _replacement(self, feature: Feature, patch: Patch, owner: object) -> Function:
        @functools.cache
        def on_new_value(name: str) -> None:
            self.warn(f"{patch.target} gets {name}, which we do not know, so the engine runs it")

        theirs, verifier = find(patch.target), self.verifier
        ours = adapted(patch.target, patch.hook_of(owner), patch.parameters, on_new_value)
        # A comparison bypasses only the features that select. Other threads may be in the others.
        name, selects = feature.name, feature.untested is not Untested.USED

        @functools.wraps(theirs)
        def call(*args: Any, **kwargs: Any) -> Any:
            if name not in self._switched_on or (selects and verifier.bypassing):
                return theirs(*args, **kwargs)
            if patch.result is not None and verifier.is_due():
                return self._compare_topk(patch, ours, theirs, args, kwargs)
            return ours(*args, **kwargs)

        return call if patch.decorator is None else cast(Function, find(patch.decorator)(call))

    def _compare_topk(
        self, patch: Patch, ours: Function, theirs: Function, args: Any, kwargs: Any
    ) -> Any:
        given = inspect.signature(theirs).bind(*args, **kwargs).arguments

        def selection(function: Function) -> Any:
            returned = function(*args, **kwargs)
            return returned if patch.result == "return" else given[str(patch.result)]

        sides = (functools.partial(selection, each) for each in (ours, theirs))
        self.verifier.against_engine(patch.target, *sides, is_topk=True)
        return ours(*args, **kwargs)  # the engine's function may have written other outputs too
