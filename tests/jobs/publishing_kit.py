"""Made-up scores for a run, which would take far longer to measure."""

from anima_core.evaluation.scoring.report import Scored
from anima_core.evaluation.scoring.scores import Scores
from anima_core.evaluation.scoring.store import Store
from anima_core.runs.folder import RunFolder
from anima_core.training.checkpoints.saved import checkpoints_of_run
from anima_core.weights.tensor_file import open_weights


def give_scores(result, *likenesses):
    """One for each checkpoint, against the base model's 0.5. None leaves it unscored."""

    def scores(likeness):
        return Scores(likeness, 0, 0, 1, likeness - 0.5, {"zork": likeness})

    store = Store(result, "made up", RunFolder(result).id, scores(0.5))
    for one, likeness in zip(checkpoints_of_run(result), likenesses, strict=True):
        if likeness is not None:
            store.add(Scored(one.step, one.path, scores(likeness), open_weights(one.path).digest()))
    store.save()
