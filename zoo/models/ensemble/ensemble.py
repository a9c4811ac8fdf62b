"""An ensemble of small networks that cross-validates itself, and grows for as long as its out-of-fold loss falls.

**The model.** There are M *members*. The training rows are dealt into M folds, and member m never trains on fold m.
(A large table has fewer members than folds. All train on the spare folds, whose rows are not scored.)
Each member is a weighted sum of P ReLU networks, its *parts*, which all read the same inputs z (`ensemble.inputs`):

    score_m(x) = Σ_p blend_p · network_mp(z(x))
    outputs(x) = link(prior + mean over m of score_m(x))

A *score* is a logit, or in regression a standardised target. `prior` is that of the base rate, and the link is
log-softmax for classes and the identity in regression. The members are computed side by side, as batched matrix
products (`networks`).

**The objective.** Only each member's last part, the *live* one, learns. Over the n training rows, it minimises

    mean over the rows outside fold m of loss(link(prior + network_m(z)), y)  +  λ σ² / √n · Σ_j ‖W_mj‖

The second term is a group lasso: W_mj are the first layer's weights on input j, so whole inputs drop out. σ² is the
variance of the residuals in regression, and 1 for classes. Columns are also hidden at random (dropout), and the
optimizer, Muon, decays the weights. A member's embeddings (`zoo.models.embeddings`) add their Gaussian prior. The
live part is trained as a whole model, and not on the other parts' residuals.

**A fit** goes in rounds (`rounds`), and the learning rate falls to zero at the end of each.

1. The first round sees none of the piecewise-linear inputs (the *ramps* of `zoo.models.inputs`), so it fits a smooth
   function. The second is regularised as strongly as a noisy table needs, and each later one less. Each goes on from
   the weights of the one before.
2. After a round, every row is scored by the member that left it out. The `blend` is set to the non-negative factors
   that minimise this out-of-fold loss, as in stacking (`folds`). A round that has only fitted noise gets a factor of
   zero, and if all do, the model predicts the base rate.
3. If the round lowered that loss, `UnitInsertion` freezes a copy of the live part as one more *kept* part, and may
   widen the live one. This is a snapshot ensemble over the strengths of regularisation.
4. When the gains have become small, `Pruning` drops the parts with a factor of zero, and then the units and the inputs
   that make no difference out of fold (`thinning`).
"""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zoo.callbacks import Offer, Probe, UnitInsertion
from zoo.callbacks.base import architecture_callbacks
from zoo.callbacks.edits import Edit, TensorEdit
from zoo.callbacks.migrations import CHECKPOINT_KEY
from zoo.callbacks.options import at_least
from zoo.callbacks.policies import Policy
from zoo.callbacks.protocols import GrowthInit, Ranking
from zoo.callbacks.scheduling.round_schedule import round_schedules
from zoo.callbacks.scheduling.run_length import RunLength
from zoo.datamodules import TabularDataModule
from zoo.models.base import Batch
from zoo.models.embeddings import looked_up, prior_penalty
from zoo.models.ensemble.folds import Folds, OutOfFold
from zoo.models.ensemble.inputs import ensemble_inputs
from zoo.models.ensemble.networks import Kept, Live, Networks
from zoo.models.ensemble.rounds import (
    LEAST_ROUNDS,
    OutOfFoldGrowth,
    OutOfFoldPruning,
    Regularisation,
    RestartSchedule,
    Rounds,
    epoch_plan,
)
from zoo.models.ensemble.thinning import N_VERSIONS, thinned_versions
from zoo.models.fold_weights import DEFAULT_FOLDS, FoldWeights
from zoo.models.inputs import Inputs, InputsModule
from zoo.models.monotone import Constraints, SignRule, checked, feature_directions
from zoo.models.numerics.blocks import LARGE_SAMPLE
from zoo.models.numerics.precision import exact_affine
from zoo.models.objectives.losses import LossName
from zoo.models.optimizers.muon import StackedMuon
from zoo.models.recipe import Plan
from zoo.models.scoring.scoreboard import own_weights, scores_of

_GPU_FOLDS = 16  # more members are more accurate, and on a GPU cost little time
# A large table gains less from averaging, so a CPU gives it fewer members: their number times the rows stays near this.
_MEMBER_ROWS, _FEWEST_MEMBERS = 400_000, 2
_MOST_EPOCHS_IN_FIRST_ROUND = 14  # so that the rounds fit into the default limit on epochs
# From here a softmax is faster, up to twice, with the classes last in memory than with the rows.
_MANY_CLASSES = 256
# Each layer's learning rate, as a multiple of the biases'. A step of Muon is spread over a whole matrix. With equal
# rates, the lasso leaves more weights on columns of noise.
_FIRST_RATE, _HIDDEN_RATE, _OUTPUT_RATE = 1.5, 2.0, 0.6
# With fewer rows the first layer's rate rises in proportion, up to a limit, or the lasso would leave columns of noise.
_FEW_ROWS, _MOST_FIRST_RATE = 1000, 4.0


class GALEnsemble(InputsModule):
    """Networks that each leave out one fold of the rows, and grow while their out-of-fold loss falls.

    Train it with the callbacks `UnitInsertion` and `Pruning`. The module's docstring gives the model and its objective.

    Each fit starts from fresh weights, unless it resumes a checkpoint, and needs one of `zoo.datamodules`.

    Args:
        n_features: The width of a row. By default the DataModule gives it.
        n_outputs: The number of classes, or 1 for regression. By default the DataModule gives it.
        n_members: The number of networks, and so of folds. By default, more on a GPU than on a CPU, where a
            large table gets fewer. A table of fewer groups gets one for each.
        n_layers: The hidden layers of each, at least two.
        initial_hidden: The units that each hidden layer starts with, or the `max_hidden` of `UnitInsertion` if fewer.
        lr: The peak learning rate of the biases, from which those of the weights follow.
        regularization: Scales the penalty, the dropout and the weight decay of all rounds.
        loss, quantile, tweedie_power: For a number: "squared", "absolute", "quantile", "poisson" or "tweedie", and
            the quantile or the power that goes with it.
        plan_for: "cpu" or "gpu": whose batch size and rate to train with. By default those of the Trainer's device.
        monotonic_cst: The columns of numbers along which the prediction, or the second class's probability, may only
            rise (1) or only fall (-1), whatever the others hold: a dict by name, or a list with 0 for a free column.

    Attributes:
        cv_scores: Out-of-fold metrics, such as the accuracy: each training row is predicted by the one member that
            left it out. They are computed when a fit ends or saves a checkpoint.
        blend: Each part's factor. `blend_to_beat` has those from before this round, and `gain` the nats by which
            the round has lowered the out-of-fold loss.

    Example:
        >>> from lightning.pytorch import Trainer
        >>> from zoo.callbacks import Pruning, UnitInsertion
        >>> from zoo.datamodules import IrisDataModule
        >>> model, callbacks = GALEnsemble(), [UnitInsertion(), Pruning()]
        >>> Trainer(max_epochs=2, barebones=True, devices=1, callbacks=callbacks).fit(model, IrisDataModule())
        >>> model.cv_scores["accuracy"] > 0.8
        True
    """

    size_unit = "units"
    has_folds = True

    def __init__(
        self,
        n_features: int = 0,
        n_outputs: int = 0,
        n_members: int | None = None,
        n_layers: int = 2,
        initial_hidden: int = 24,
        lr: float | None = None,
        regularization: float = 1.0,
        loss: LossName = "squared",
        quantile: float | None = None,
        tweedie_power: float | None = None,
        plan_for: Literal["cpu", "gpu"] | None = None,
        monotonic_cst: Constraints | None = None,
    ) -> None:
        super().__init__(None, lr, "rounds", regularization, loss, quantile, tweedie_power, plan_for)
        self.monotonic_cst = monotonic_cst = checked(monotonic_cst)
        self.save_hyperparameters()
        self._given_members = n_members if n_members is None else at_least("n_members", n_members, 2)
        self.n_layers = at_least("n_layers", n_layers, 2)
        self.initial_hidden = at_least("initial_hidden", initial_hidden, 1)
        self.cv_scores: dict[str, float] = {}
        self._round_regularisation = Regularisation.of_round(0, 0)
        self._judged_step, self._cv_loss = -1, math.nan
        self._unscored: tuple[OutOfFold, Tensor] | None = None
        self.build(n_features, n_outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.outputs_from(self.inputs(x), self.vectors(x))

    def vectors(self, x: Tensor) -> Tensor | None:
        """The rows' embeddings (parts, members, columns with codes * embedding width, rows), if there are any."""
        lines = self.inputs.codes(x)
        return None if lines is None else torch.stack([looked_up(part.table, lines) for part in self.parts])

    def outputs_from(self, inputs: Tensor, vectors: Tensor | None) -> Tensor:
        each_part = (
            part(inputs.T, None if vectors is None else vectors[at]) for at, part in enumerate(self.parts)
        )
        scores = torch.stack([*each_part]).mean(1)
        return self.task.link(self.prior + (self.blend[:, None, None] * scores).sum(0).T)

    def batch_loss(self, x: Tensor, y: Tensor, weight: Tensor | None) -> Tensor:
        """The live part's loss, with a `weight` for each member and row."""
        dropout = 1 - (1 - self._round_regularisation.dropout) ** self.regularization
        live, task, inputs, lines = self.live.networks, self.task, self.inputs(x).T, self.inputs.codes(x)
        vectors = None if lines is None else looked_up(live.table, lines)
        if dropout and self.training:
            present = nn.functional.dropout(inputs.new_ones(self._n_groups, len(x)), dropout)
            inputs *= present.index_select(0, self.inputs.group.round().long())
        if self._round_regularisation.smooth:
            inputs[self.inputs.n_values :] = 0
        offset, units = live.offset + self.prior[:, None], live.last_units(inputs, vectors)
        if self.n_outputs < _MANY_CLASSES:
            outputs = task.link(exact_affine(offset, live.output, units), 1)
            losses = task.true_class_losses(task.true_class(outputs, y), y)
        else:
            outputs = task.link(exact_affine(offset.mT, units.mT, live.output.mT))
            losses = task.losses(outputs.flatten(0, 1), y.repeat(self.n_members)).view(-1, len(y))
        return (losses if weight is None else losses * weight).mean()

    def penalty(self) -> Tensor:
        """The group lasso λ √n Σ_j ‖W_mj‖, averaged over the members. `training_step` multiplies it by σ² / n."""
        first = self.live.first
        lengths = (first * first).sum(1).add(1e-8).sqrt()
        lasso = lengths.sum() * (self._round_regularisation.lasso * math.sqrt(self.n_rows) / self.n_members)
        return lasso + prior_penalty(self.live.table) if self.inputs.codes.n_columns else lasso

    def sign_rules(self) -> list[SignRule]:
        return self.live.networks.sign_rules(self.inputs) if self.monotonic_cst else []

    # Shapes

    def build(self, n_features: int, n_outputs: int) -> None:
        width = self.initial_hidden if n_features else 0
        self._start(Inputs(n_features), torch.zeros(n_outputs), self._folds_wanted, width)

    @property
    def _folds_wanted(self) -> int:
        return self._given_members or (_GPU_FOLDS if self.plans_for_gpu else DEFAULT_FOLDS)

    def _members_for(self, data: TabularDataModule) -> int:
        folds = Folds.of(data, self._folds_wanted)
        members = int(folds.of_rows.max()) + 1
        if not (self._given_members or self.plans_for_gpu):
            members = min(
                members, math.ceil(_MEMBER_ROWS / (folds.independent_rows * self.informative_share))
            )
        return max(_FEWEST_MEMBERS, members)

    def _folds_of(self, data: TabularDataModule) -> Folds:
        return Folds.of(data, max(self._folds_wanted, self.n_members))

    def _start(self, inputs: Inputs, prior: Tensor, members: int, width: int) -> None:
        n_features, n_inputs = inputs.n_values, inputs.width
        networks = Networks.draw(
            members, self.n_layers, width, inputs.spread[:n_features], len(prior), inputs.codes
        )
        # The first round does not train the weights of the ramps, so they start at zero.
        networks = networks._replace(first=nn.functional.pad(networks.first, (0, n_inputs - n_features)))
        self.inputs = inputs
        self.live, self.kept = Live(networks), Kept()
        self.prior, self.blend = nn.Buffer(prior), nn.Buffer(torch.ones(1))
        self.blend_to_beat, self.gain = nn.Buffer(torch.zeros(1)), nn.Buffer(torch.zeros(()))

    @property
    def n_members(self) -> int:
        return len(self.live.first)

    @property
    def parts(self) -> list[Networks]:
        live = self.live.networks
        return [*self.kept.unpacked(like=live), live]

    @property
    def n_outputs(self) -> int:
        return len(self.prior)

    @property
    def size(self) -> int:
        """The units in each hidden layer of each member."""
        return sum(self.kept.widths) + self.live.networks.width

    @property
    def row_cells(self) -> int:
        return max(math.prod(self.live.first.shape[:2]), self.n_inputs)

    # Growing and pruning

    def growth_policy(self, price: float) -> Policy:
        return OutOfFoldGrowth(price, self._rounds)

    def pruning_policy(self, price: float) -> Policy:
        return OutOfFoldPruning(price, self._rounds)

    @torch.no_grad()
    def propose_units(self, probe: Probe, *, limit: int, init: GrowthInit, priced: bool) -> Offer:
        """One change: to freeze a copy of the live part, and perhaps widen it. Its value is the round's gain."""
        live = self.live.networks
        if limit < live.width:
            return Offer()
        # The width doubles after a gain of one nat for each weight of a hidden layer. The first round does not count:
        # its gain is over the base rate, and says nothing of the width that is needed.
        earned = self.kept.widths and self.gain > live.width**2
        width = min(limit, 2 * live.width) if earned else live.width
        wider = live.widened(width, self.inputs)
        for rule in wider.sign_rules(self.inputs) if self.monotonic_cst else ():
            rule.project()
        return Offer(
            [float(self.gain)], lambda _: self._edit([*self.parts, wider], [*self.blend.tolist(), 0])
        )

    @torch.no_grad()
    def propose_removals(self, probe: Probe, *, ranking: Ranking = "loss") -> Offer:
        """Ever thinner versions of the parts that have a share in the blend."""
        self._judge()
        self._update_cv_scores()
        shares = zip(self.parts, self.blend.tolist(), strict=True)
        parts = [part.times(factor) for part, factor in shares if factor] or [self.live.networks.times(0.0)]
        rows = self._out_of_fold(self.affordable_rows(LARGE_SAMPLE // N_VERSIONS))
        versions = thinned_versions(parts, self.inputs, rows)
        if len(parts) == len(self.blend):  # the first version is then the model as it is
            del versions[0]

        def take(count: int) -> Edit:
            parts, stays, _ = versions[count - 1]
            # Rescaled so that equal factors with a sum of 1 give this model, since the refit penalises a larger sum.
            parts = [part._replace(first=part.first[..., stays]).times(len(parts)) for part in parts]
            return [*self._edit(parts, [1 / len(parts)] * len(parts)), *self.inputs.keeping(stays)]

        return Offer([each.cost for each in versions], take)

    def _edit(self, parts: Sequence[Networks], blend: Sequence[float]) -> Edit:
        *kept, live = parts
        blends = [TensorEdit(self, name, self.blend.new_tensor(blend)) for name in ("blend", "blend_to_beat")]
        return [*self.kept.replaced_by(kept), *self.live.replaced_by(live), *blends]

    # Judging out of fold

    def _judge(self) -> None:
        """Fit the blend to the out-of-fold scores, and note what the live part gains."""
        if self._judged_step == self.global_step:
            return
        self._judged_step = self.global_step
        with torch.inference_mode(False):
            rows = self._out_of_fold(self.affordable_rows(LARGE_SAMPLE))
            parts = rows.scores(self.inputs, *self.parts)
            blend = parts.new_tensor(self.trainer.strategy.broadcast(rows.best_blend(parts).tolist()))
            scores, before = (
                torch.tensordot(each.float().cpu(), parts, 1) for each in (blend, self.blend_to_beat)
            )
            self._cv_loss = float(rows.loss(scores))
            self.blend.copy_(blend)
            self.gain.copy_((rows.loss(before) - self._cv_loss) * rows.nats_per_loss(before))
            self._unscored = rows, parts

    @torch.inference_mode(False)
    def _update_cv_scores(self) -> None:
        """Computes `cv_scores` from the last `_judge`. That is put off until they are needed, since it is slow.

        No row may be scored under a choice that it helped to make. So the blend is cross-fitted. Pruning chooses on
        all rows, so the pruned model's metrics replace the earlier ones only if its loss is no better.
        """
        if self._unscored is None:
            return
        (rows, parts), self._unscored = self._unscored, None
        weight = own_weights(self._data, "train")
        weight = None if weight is None else weight[rows.positions.numpy()]
        outputs = rows.cross_fitted_outputs(parts)
        scores = scores_of(self.task, self._fitted_schema().target, outputs, rows.y, weight)
        if not (self._is_pruned and scores["loss"] < self.cv_scores.get("loss", -math.inf)):
            self.cv_scores = scores

    @property
    def _is_pruned(self) -> bool:
        """Whether the model was pruned, and has learnt nothing since."""
        changes = (change for each in architecture_callbacks(self.trainer) for change in each.history)
        return round_schedules(self.trainer).finishing and any(change.action == "prune" for change in changes)

    def _out_of_fold(self, most_rows: int) -> OutOfFold:
        return OutOfFold.draw(
            self._data.train_rows, self._folds.first(self.n_members), most_rows, self.task, self.prior
        )

    def out_of_fold_outputs(self, data: TabularDataModule) -> tuple[Tensor, Tensor]:
        folds = self._folds_of(data).first(self.n_members)
        most_rows = round(LARGE_SAMPLE / self.informative_share)
        rows = OutOfFold.draw(data.train_rows, folds, most_rows, self.task, self.prior)
        scores = torch.tensordot(self.blend.float().cpu(), rows.scores(self.inputs, *self.parts), 1)
        return rows.positions, rows.outputs(scores)

    # Training

    def plan(self, n_rows: int) -> Plan:
        return epoch_plan(n_rows, self.plans_for_gpu)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        # Members that had trained on other folds would know the rows that they are judged by.
        if stage == "fit" and self.trainer.global_step == 0:
            data, callbacks = self._data, architecture_callbacks(self.trainer)
            rows, members = data.train_rows, self._members_for(data)
            if any(each.timing.every_n_steps or each.timing.start is not None for each in callbacks):
                raise ValueError(
                    "GALEnsemble grows and prunes between its rounds. Leave out the callbacks' every_n_steps and start."
                )
            width = min([self.initial_hidden, *self.limits(UnitInsertion, "max_hidden")])
            inputs = ensemble_inputs(
                rows.x,
                rows.y,
                data.schema.encoder.features,
                feature_directions(self.monotonic_cst, data.schema),
            )
            self._start(inputs, self.base_scores(self.n_outputs), members, width)

    def make_optimizer(self, recipe: Plan) -> torch.optim.Optimizer:
        """A group's weight decay is its "decay" times that of the round."""
        lr, live = recipe.lr, self.live.networks
        first_rate = min(_FIRST_RATE * max(1.0, _FEW_ROWS / self.n_rows), _MOST_FIRST_RATE)
        matrices = [
            {"params": [weight], "lr": lr * rate, "orthogonal": True, "decay": 1 / rate}
            for weight, rate in (
                (live.first, first_rate),
                (live.hidden, _HIDDEN_RATE),
                (live.reader, _HIDDEN_RATE),
            )
        ]
        output = {"params": [live.output], "lr": lr * _OUTPUT_RATE, "decay": 1.0}
        undecayed = {"params": [live.bias, live.offset, live.table], "lr": lr, "decay": 0.0}
        return StackedMuon([*matrices, output, undecayed])

    def make_schedule(self, optimizer: torch.optim.Optimizer) -> RestartSchedule:
        return RestartSchedule(optimizer, self.trainer, self._rounds)

    def on_train_start(self) -> None:
        super().on_train_start()
        self._folds = folds = self._folds_of(self._data)
        self.fold_weights = FoldWeights(folds.of_rows.to(self.device), folds.n_folds, self.n_members)
        self._judged_step = self._planned_epoch = -1
        self._n_groups = round(float(self.inputs.group.max())) + 1
        if self.global_step:  # the checkpoint may have been saved between a round's last step and its judging
            self._judge()

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        # Not at the epoch's start, a hook that Lightning skips after some resumes.
        if self._planned_epoch != self.current_epoch:
            self._planned_epoch = self.current_epoch
            self._round_regularisation = Regularisation.of_round(
                self._rounds.at(self.current_epoch)[0], self.n_rows, self.n_features
            )
            loader: Any = self.trainer.train_dataloader
            passes_per_step = self.trainer.accumulate_grad_batches / loader.steps_per_pass
            decay = self._round_regularisation.step_decay(passes_per_step) * self.regularization
            for group in self.trainer.optimizers[0].param_groups:
                if "decay" in group:  # which an optimizer of the user's has not
                    group["weight_decay"] = decay * group["decay"]

    def on_train_batch_end(self, *_: Any) -> None:
        super().on_train_batch_end()
        if round_schedules(self.trainer).done:
            self.trainer.should_stop = True

    def on_validation_start(self) -> None:
        super().on_validation_start()
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            self._judge()

    def on_train_epoch_end(self) -> None:
        self._require_finite()
        # The last step's loss is of a pruned model under dropout, and says nothing of training.
        if round_schedules(self.trainer).finishing:
            self._loss_sum, self._n_steps = None, 0
        ended = self._rounds.just_ended(self.current_epoch + 1)
        is_last = self.trainer.should_stop or RunLength.of(self.trainer).epochs_left <= 1
        if ended or self._judged_step < 0 or is_last:
            self._judge()
            self._epoch_record["cv_loss"] = self._cv_loss
        super().on_train_epoch_end()
        if not self.trainer.barebones:
            self.log("cv_loss", self._cv_loss, prog_bar=True, sync_dist=self.trainer.world_size > 1)
        if ended >= LEAST_ROUNDS and not architecture_callbacks(self.trainer):
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self._update_cv_scores()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._update_cv_scores()
        super().on_save_checkpoint(checkpoint)
        checkpoint[CHECKPOINT_KEY]["cv_scores"] = dict(self.cv_scores)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.cv_scores, self._unscored = dict(checkpoint[CHECKPOINT_KEY]["cv_scores"]), None

    @property
    def _data(self) -> TabularDataModule:
        if (data := self._datamodule()) is None:
            raise ValueError(
                "GALEnsemble needs all training rows at hand, to give each a fold. "
                "Fit it on one of zoo.datamodules, such as ArrayDataModule(X, y)."
            )
        return data

    @property
    def _epoch_steps(self) -> int:
        self.trainer.fit_loop.setup_data()
        return int(RunLength.of(self.trainer).epoch_steps)

    @property
    def _rounds(self) -> Rounds:
        """The first round is one epoch, unless the user's batch size makes epochs shorter than planned."""
        wanted = self.plan(len(self._data.train_rows.x)).min_steps
        wanted = min(wanted, self._timed_steps or wanted)
        return Rounds(min(math.ceil(wanted / self._epoch_steps), _MOST_EPOCHS_IN_FIRST_ROUND))
