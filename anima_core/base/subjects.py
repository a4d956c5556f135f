"""The kinds of thing that a LoRA can be of."""

CHARACTER, STYLE, CONCEPT = SUBJECT_KINDS = "character", "style", "concept"
