"""Counting a step's memory takes half of a tiny run's time, so equal runs share one count."""

_WITHOUT_EFFECT = ("output", "steps", "epochs", "seed", "saving", "previews", "evaluation", "tracking", "validation")


def remembering(survey):
    known = {}

    def remembered(family, model, batch, settings, dtype, parts, shards, device):
        if device.type != "cpu" or parts or type(family).__name__ not in ("Anima", "Wan"):
            return survey(family, model, batch, settings, dtype, parts, shards, device)
        weights = [(name, one.shape, one.dtype, one.requires_grad) for name, one in model.named_parameters()]
        inputs = [{name: one.shape for name, one in tensors.items()} for tensors in (*batch.texts, *batch.controls)]
        chosen = {name: value for name, value in vars(settings).items() if name not in _WITHOUT_EFFECT}
        chosen["optimizer"] = vars(settings.optimizer) | {"learning_rate": 0}
        key = repr((weights, batch.latents.shape, inputs, chosen, dtype, shards))
        if key not in known:
            known[key] = survey(family, model, batch, settings, dtype, parts, shards, device)
        return known[key]

    return remembered
