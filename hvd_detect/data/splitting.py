"""Decides which of the given images a run trains on, and which it is scored on.

No photograph is in both, unless data.train_on_scored says so, or nothing else is left.
"""

from dataclasses import replace

import numpy as np

from hvd_detect.data import holdout
from hvd_detect.data.checks.twins import copies_in, twin_groups
from hvd_detect.data.data_state import DataState, Remembered, now_trained_on, was_trained_on
from hvd_detect.data.drafts import NOTICE
from hvd_detect.data.example import Split
from hvd_detect.data.given_data import GivenData
from hvd_detect.data.joining import join
from hvd_detect.errors import InputError
from hvd_detect.system import console

# A split that has more than this share of the training photographs is the training data again.
_SHARE_OF_THE_SAME_DATA = 0.9
_DRAFTED = f"predict drafted their labels. Delete the {NOTICE} there once you have corrected them"


class Splitting:
    """The training and validation images of a run. Both keep their fingerprints.

    `past` is what the run itself remembers, and `earlier` what a run that it fine-tunes does.
    `notes` tell the user of the result, and `scoring_notes` of images that cannot be scored.
    """

    def __init__(
        self, given: GivenData, past: DataState | None, earlier: DataState | None = None
    ) -> None:
        self._given = given
        self._config = given.config
        self._past = past
        # A model with other classes has learnt nothing that a score here could flatter.
        is_related = earlier and not set(earlier.classes).isdisjoint(given.train.classes)
        self._earlier = earlier if is_related else None
        history = past or self._earlier
        self._trained_before = history.trained_on if history else ""
        self.notes: list[str] = []
        self.scoring_notes: list[str] = []
        self._remembered: list[Remembered | None] = [None] * len(given.sets)

        given_val = None if self._config.folds else given.labelled_val()
        is_same_data = bool(given_val and self._is_training_data(given_val))
        val = given_val and self._unseen(given_val, is_same_data)
        self._is_held_out = self._hold_out(has_val=bool(val))
        if self._is_held_out.all():
            raise InputError(f"{given.train.source} has only the images that the run holds out.")
        self.val = self._with_holdout(val)
        self.train = given.train
        if self._is_held_out.any():
            self.train = given.train.where(~self._is_held_out)
        if not self._config.train_on_scored:
            unused_vals = given.vals if self._config.folds else []
            for scored in filter(None, (self.val, *unused_vals, *given.tests)):
                self._leave_out_copies(scored)
        if given_val and is_same_data and not self.val:
            self.val = given_val
            self.notes.clear()
            self.scoring_notes = [
                f"{given_val.source} has the training images, and none is held out (data.holdout). "
                "Its scores say nothing of new images."
            ]

    @property
    def held_out(self) -> tuple[tuple[str, ...], ...]:
        """The names of each dataset's held-out images."""
        set_of_image = self._given.set_of_image
        names = []
        for number, remembered in enumerate(self._remembered):
            if isinstance(remembered, tuple):
                names.append(remembered)  # An image that is gone may come back.
            else:
                examples = self._given.sets[number].train.examples
                names.append(holdout.names_of(examples, self._is_held_out[set_of_image == number]))
        return tuple(names)

    @property
    def trained_on(self) -> str:
        """The photographs that the model will have been trained on, as a `DataState` has them."""
        val = self.val
        unseen = val and val.where(copies_in(val, self.train) < 0)
        return now_trained_on(self._trained_before, self.train, unseen)

    def _is_training_data(self, val: Split) -> bool:
        if self._config.train_on_scored:
            return False
        return bool((copies_in(self._given.train, val) >= 0).mean() > _SHARE_OF_THE_SAME_DATA)

    def _unseen(self, val: Split, is_same_data: bool) -> Split | None:
        """The validation images without those that the model has seen, or cannot do without."""
        if self._config.train_on_scored:
            return val
        if is_same_data:
            is_seen = copies_in(val, self._given.train) >= 0
            why = "are training images, which cannot all be left out"
        else:
            is_seen = was_trained_on(val, self._trained_before)
            why = "have been trained on by this model before"
        if not is_seen.any():
            return val
        self.scoring_notes.append(
            f"{val.source}: {is_seen.sum()} of its {len(is_seen)} images {why}, so they are not "
            "scored. To score them anyway, set data.train_on_scored=true."
        )
        return None if is_seen.all() else val.where(~is_seen)

    def _hold_out(self, has_val: bool) -> np.ndarray:
        """Which of the training images are scored instead: bool [images]."""
        config = self._config
        past = self._past
        if past and past.held_out and self._has_same_settings(past):
            chosen = self._recall(past, has_val)
        elif has_val:
            return self._nothing()
        elif (chosen := self._earlier_holdout()).any():
            count = console.counted(chosen.sum(), "image")
            self.notes.append(f"the run is scored on the {count} that model.init_from held out.")
            return chosen
        elif config.folds or config.holdout:
            chosen = self._draw()
        self._announce(chosen, has_val)
        return chosen

    def _nothing(self) -> np.ndarray:
        return np.zeros(len(self._given.train.examples), bool)

    def _has_same_settings(self, state: DataState) -> bool:
        config = self._config
        is_same_fold = state.fold == (config.folds, config.fold)
        return is_same_fold and (bool(config.folds) or state.holdout == config.holdout)

    def _recall(self, state: DataState, has_val: bool) -> np.ndarray:
        """The images that a run has held out. A dataset that is new to it lends none."""
        given = self._given
        self._remembered = given.remembered_by(state)
        chosen = []
        for number, each in enumerate(given.sets):
            if has_val and (each.val or self._config.val):
                self._remembered[number] = None  # Validation data has replaced its holdout.
            remembered = self._remembered[number] or ()
            found, gone = holdout.recall(each.train.examples, remembered)
            chosen.append(found)
            if gone and not callable(remembered):
                self.scoring_notes.append(
                    f"{each.train.source} has lost {len(gone)} of the {len(remembered)} images "
                    f"that the run held out, such as {gone[0]}. Its scores are not comparable with "
                    "earlier ones."
                )
        return np.concatenate(chosen)

    def _earlier_holdout(self) -> np.ndarray:
        """The images that the fine-tuned run held out, if the data still has them."""
        given = self._given
        earlier = self._earlier
        if not (earlier and self._has_same_settings(earlier)):
            return self._nothing()
        remembered = zip(given.sets, given.remembered_by(earlier), strict=True)
        recalled = [holdout.recall(each.train.examples, names or ()) for each, names in remembered]
        chosen = np.concatenate([found for found, _ in recalled])
        chosen &= ~was_trained_on(given.train, self._trained_before)
        # A few may be namesakes in other data. They must do if no other image is known to be new.
        is_mostly_gone = sum(len(gone) for _, gone in recalled) > chosen.sum()
        return self._nothing() if is_mostly_gone and self._trained_before else chosen

    def _draw(self) -> np.ndarray:
        """Draws a holdout or a fold from the images that may be scored: bool [images]."""
        given = self._given
        config = self._config
        may_be_scored = ~np.concatenate([each.is_drafted for each in given.sets])
        self._note_not_lent(~may_be_scored, _DRAFTED)
        earlier = self._earlier
        if not earlier or config.train_on_scored:
            return self._draw_among(may_be_scored)
        is_seen = was_trained_on(given.train, self._trained_before)
        self._note_not_lent(is_seen, "model.init_from was trained on them")
        chosen = self._draw_among(may_be_scored & ~is_seen)
        if earlier.held_out or not self._has_same_settings(earlier):
            return chosen
        # A checkpoint in one file names no images, but the same draw finds its holdout again.
        again = self._draw_among(may_be_scored) & ~is_seen
        return again if again.sum() > chosen.sum() else chosen

    def _draw_among(self, may_be_scored: np.ndarray) -> np.ndarray:
        """Draws a holdout or a fold from these images: bool [images] -> bool [images]."""
        given = self._given
        config = self._config
        candidates = given.train if may_be_scored.all() else given.train.where(may_be_scored)
        candidates = replace(candidates, twin_groups=twin_groups(candidates))
        chosen = self._nothing()
        if config.folds:
            chosen[may_be_scored] = holdout.deal(candidates, config.folds) == config.fold
        else:
            sets = given.set_of_image[may_be_scored]
            chosen[may_be_scored] = holdout.draw(candidates, config.holdout, sets)
        return chosen

    def _note_not_lent(self, images: np.ndarray, why: str) -> None:
        if images.any():
            count = console.counted(images.sum(), "image")
            self.notes.append(f"{count} cannot be held out, since {why}.")

    def _announce(self, chosen: np.ndarray, has_val: bool) -> None:
        """Notes what is done for each dataset that has no validation split."""
        config = self._config
        if config.folds:
            self.notes.append(
                f"the run is scored on fold {config.fold} of {config.folds}, which has "
                f"{chosen.sum()} of the {len(chosen)} training images."
            )
            return
        counts = np.bincount(self._given.set_of_image[chosen], minlength=len(self._given.sets))
        for each, count in zip(self._given.sets, counts.tolist(), strict=True):
            if has_val and not count:
                continue
            fix = "Name one with --val."
            if "test" in each.sources:
                fix += " The test split is left for evaluate --split test."
            effect = "it is not scored"
            if count:
                effect = f"{count} of its images are held out (data.holdout)"
            self.notes.append(f"{each.train.source} has no validation split, so {effect}. {fix}")

    def _with_holdout(self, val: Split | None) -> Split | None:
        if not self._is_held_out.any():
            return val
        given = self._given
        lenders = np.unique(given.set_of_image[self._is_held_out]).tolist()
        source = " + ".join(f"{given.sets[number].train.source} (held out)" for number in lenders)
        held_out = replace(given.train.where(self._is_held_out), source=source, problems=())
        return join([val, held_out]) if val else held_out

    def _leave_out_copies(self, scored: Split) -> None:
        """Drops the training images that are copies of scored ones, unless those are nearly all."""
        train = self.train
        copies = copies_in(train, scored)
        is_copy = copies >= 0
        if not is_copy.any():
            return
        first = int(is_copy.argmax())
        example = f"{train.examples[first].name} is {scored.examples[copies[first]].name}"
        objects = train.examples.objects
        takes_all_boxes = is_copy[objects.image[~objects.ignored]].all()
        if takes_all_boxes or is_copy.mean() > _SHARE_OF_THE_SAME_DATA:
            self.notes.append(
                f"{scored.source} has copies of nearly all that the run trains on, which flatters "
                f"its scores (first: {example})."
            )
            return
        self.train = train.where(~is_copy)
        self.notes.append(
            f"{console.counted(is_copy.sum(), 'image')} left out of training, since "
            f"{scored.source} has the same photograph to score on (first: {example})."
        )
